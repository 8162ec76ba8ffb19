"""How a global batch is split: lengths and costs in, one process's micro-batches out.

The gradient doesn't depend on the split, so the planner is free to choose the fastest. Every process
plans from the same lengths and takes its own part, which needs no communication. Costs are counted in
tokens and are constants, not timings, so that a run repeats bit for bit.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from evenstep.engine.batching.buckets import Buckets
from evenstep.lib.shapes import Shape, deal, round_up

MOST_BOUNDARIES = 96  # places tried for a boundary; the search is quadratic in them
# For each weight, and for the launches. Only the CPU's are measured. A TPU launches a whole graph at once.
OVERHEADS = {"cpu": (40, 5e7), "cuda": (200, 2e11), "xla": (200, 5e9), "tpu": (200, 5e9)}

Kinds = Sequence[Hashable] | None
"""If given, only examples of one kind share a micro-batch."""


@dataclass(frozen=True)
class Part:
    """One micro-batch of the plan."""

    members: list[int]
    """Positions in the global batch. Empty for a process with nothing to do."""

    size: int
    """Examples to run: the members, then dummy examples."""

    shape: Shape | None = None
    """Where shapes are fixed."""


def by_kind(members: Sequence[int], kinds: Kinds) -> list[list[int]]:
    parts: dict[Hashable, list[int]] = {}
    for member in members:
        parts.setdefault(kinds[member] if kinds else None, []).append(member)
    return list(parts.values())


def micro_batch_overhead(
    device: str, all_weights: int, multiplied_weights: int, bytes_sent: int = 0
) -> float:
    """What one more micro-batch costs, in tokens.

    It touches every weight and its gradient once, embeddings included, and launches every kernel again,
    while a token pays only for the weights that it is multiplied by. A byte that FSDP sends takes about as
    long as touching a weight: 350 GB/s, beside 400 TFLOP/s.
    """
    per_weight, launches = OVERHEADS.get(device, OVERHEADS["cuda"])
    return (per_weight * (all_weights + bytes_sent) + launches) / max(multiplied_weights, 1)


@dataclass
class Planner:
    processes: int = 1
    overhead: float = 64
    max_examples: float = math.inf
    max_tokens: float = math.inf
    """Both limits are per micro-batch. One example alone is always allowed."""

    packed: bool = False
    """Whether examples run without padding."""

    lockstep: bool = False
    """Whether all processes must run the same number of micro-batches."""

    buckets: Buckets | None = None
    """The shapes that are allowed, where each new one costs a compilation."""

    virtual_devices: int | None = None

    def plan(
        self, lengths: Sequence[int], process: int, speeds: Sequence[float] | None = None, kinds: Kinds = None
    ) -> list[Part]:
        """This process's micro-batches: at least one and, where there is a choice, the smallest last."""
        if self.virtual_devices:
            return self._plan_virtually(self.virtual_devices, lengths, process, kinds)
        if self.buckets:
            passes = self.buckets.passes(lengths, self.processes)
            return [Part(groups[process], shape.size, shape) for shape, groups in passes]
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        if self.lockstep:
            return self._plan_in_lockstep(order, lengths, process, kinds)
        if self.packed:  # without padding only the sums matter
            return self.split(deal(lengths, self.processes, speeds=speeds)[process], lengths, kinds)
        stretches = self._split_by_length([lengths[i] for i in order], speeds or [1.0] * self.processes)
        return self.split([order[i] for i in stretches[process]], lengths, kinds)

    def split(self, local: Sequence[int], lengths: Sequence[int], kinds: Kinds = None) -> list[Part]:
        """Split one process's local batch. Its limits may differ from those of the other processes."""
        local = sorted(local, key=lengths.__getitem__, reverse=True)
        groups = [group for part in by_kind(local, kinds) for group in self._group(part, lengths, 1)]
        groups.sort(key=lambda group: self.tokens([lengths[i] for i in group]), reverse=True)
        return [Part(group, len(group)) for group in groups] or [Part([], 1)]

    def tokens(self, lengths: Sequence[int]) -> int:
        """The positions computed for one micro-batch, padding included."""
        return sum(lengths) if self.packed else len(lengths) * max(lengths, default=0)

    def _plan_virtually(self, devices: int, lengths: Sequence[int], process: int, kinds: Kinds) -> list[Part]:
        """Example i goes to virtual device i mod `devices`, whatever the real processes are."""
        whole = [range(first, len(lengths), devices) for first in range(min(devices, len(lengths)))]
        groups = [part for group in whole for part in by_kind(group, kinds)]
        own = groups[process :: self.processes]
        passes = math.ceil(len(groups) / self.processes) if self.lockstep else max(len(own), 1)
        own += [[]] * (passes - len(own))
        own.reverse()  # device 0's BatchNorm statistics are kept, so the main process runs it last
        if self.buckets:
            # A short micro-batch gets a shape of its own, since BatchNorm would see any dummy examples.
            shape = self.buckets.shape_for(groups, lengths)
            sizes = [len(members) or shape.size for members in own]
            return [Part(members, size, shape._replace(size=size)) for members, size in zip(own, sizes)]
        return [Part(members, max(len(members), 1)) for members in own]

    def _plan_in_lockstep(
        self, order: list[int], lengths: Sequence[int], process: int, kinds: Kinds
    ) -> list[Part]:
        """Group the whole batch, and split each group among the processes, so that all run as many passes."""
        own: list[list[int]] = []
        for part in by_kind(order, kinds):
            if self.packed:
                own += self._deal_packed(part, lengths)[process :: self.processes]
            else:
                own += [
                    group[process :: self.processes] for group in self._group(part, lengths, self.processes)
                ]
        return [Part(members, max(len(members), 1)) for members in own]

    def _deal_packed(self, members: list[int], lengths: Sequence[int]) -> list[list[int]]:
        """Into the fewest even micro-batches that are within the limits, as many for each process."""
        sizes = [lengths[i] for i in members]
        filled = sum(min(size / self.max_tokens, 1) for size in sizes)
        count = round_up(max(filled, len(sizes) / self.max_examples, 1), self.processes)
        while True:
            groups = deal(sizes, count, self.max_examples)
            if all(len(group) <= 1 or sum(sizes[i] for i in group) <= self.max_tokens for group in groups):
                return [[members[i] for i in group] for group in groups]
            count += self.processes

    def _split_by_length(self, lengths: list[int], speeds: Sequence[float]) -> list[Sequence[int]]:
        """Give each process a stretch of similar lengths, so that the slowest finishes soonest."""
        count, sums = len(lengths), [0, *accumulate(lengths)]
        if count <= len(speeds):
            return [range(process, min(process + 1, count)) for process in range(len(speeds))]

        def cost(start: int, end: int) -> float:
            # Splitting a stretch into k micro-batches leaves about 1/k of its padding.
            tokens = sums[end] - sums[start]
            padding = (end - start) * lengths[start] - tokens
            if padding <= self.overhead:
                return tokens + padding + self.overhead
            return tokens + 2 * math.sqrt(padding * self.overhead)

        def fill(deadline: float) -> list[int]:
            ends = [0]
            for process, speed in enumerate(speeds[:-1]):
                start = ends[-1]
                leaving_one_each = count - (len(speeds) - 1 - process)
                further = range(start + 2, leaving_one_each + 1)
                ends.append(start + 1 + bisect_right(further, deadline * speed, key=lambda e: cost(start, e)))
            return [*ends, count]

        too_soon, enough = 0.0, cost(0, count) / min(speeds)
        while enough - too_soon > 0.5:
            deadline = (too_soon + enough) / 2
            if cost(fill(deadline)[-2], count) <= deadline * speeds[-1]:
                enough = deadline
            else:
                too_soon = deadline
        return [range(start, end) for start, end in pairwise(fill(enough))]

    def _group(self, order: list[int], lengths: Sequence[int], processes: int) -> list[list[int]]:
        """Group examples, sorted longest first, at the least cost. `processes` will share each group."""
        sizes = [lengths[i] for i in order]
        if self.packed:
            return self._group_packed(order, sizes)

        def pieces(start: int, end: int) -> int:
            room = max(1, int(min(self.max_examples, self.max_tokens / max(sizes[start], 1), len(sizes))))
            return math.ceil((end - start) / (room * processes))

        places = [0, *(i for i in range(1, len(sizes)) if sizes[i] != sizes[i - 1])]
        places = [*places[:: math.ceil(len(places) / MOST_BOUNDARIES)], len(sizes)]
        best = {0: (0.0, 0)}  # end -> the least cost up to there, and where its last stretch starts
        for end in places[1:]:
            best[end] = min(
                (cost + pieces(start, end) * self.overhead * processes + (end - start) * sizes[start], start)
                for start, (cost, _) in best.items()
            )
        groups: list[list[int]] = []
        end = len(sizes)
        while end:
            start = best[end][1]
            count = pieces(start, end)
            edges = [start + (end - start) * piece // count for piece in range(count + 1)]
            groups[:0] = [order[left:right] for left, right in pairwise(edges)]
            end = start
        return groups

    def _group_packed(self, order: list[int], sizes: list[int]) -> list[list[int]]:
        """Without padding splitting saves nothing, so split only at the limits."""
        groups: list[list[int]] = []
        tokens = 0
        for member, size in zip(order, sizes):
            if not groups or len(groups[-1]) >= self.max_examples or tokens + size > self.max_tokens:
                groups.append([])
                tokens = 0
            groups[-1].append(member)
            tokens += size
        return groups
