"""The few shapes that micro-batches may have where each new one costs a compilation, as on a TPU.

They are chosen by trying ladders of shapes on some of the run's own global batches.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

ATTENTION_PARITY = 1500  # the length at which attention costs about as much as the rest of a layer
ALIGNMENT = 8
GRAPHS = 6  # for the rungs. The rest of a training step takes about five


class Shape(NamedTuple):
    size: int
    """Examples, filler included."""

    length: int
    """What `collate` pads them to."""

    packed: tuple[int, int] | None = None
    """The number and the length of the sequences that the layers see instead."""

    @property
    def computed(self) -> tuple[int, int]:
        return self.packed or (self.size, self.length)

    @property
    def tokens(self) -> int:
        return math.prod(self.computed)


Pass = tuple[Shape, list[list[int]]]
"""One micro-batch on every process: their shape, and each one's positions in the global batch."""


def round_up(number: float, step: int) -> int:
    return math.ceil(number / step) * step


def work(sequences: int, length: int) -> float:
    return sequences * length * (1 + length / ATTENTION_PARITY)


def deal(
    lengths: Sequence[int], count: int, most: float = math.inf, speeds: Sequence[float] | None = None
) -> list[list[int]]:
    """Into `count` parts of at most `most` examples. Each, from the longest, goes where work ends first."""
    parts: list[list[int]] = [[] for _ in range(count)]
    speeds = speeds or [1] * count
    busy = sorted((0.0, -speed, part) for part, speed in enumerate(speeds))
    for example in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        until, rank, part = heapq.heappop(busy)
        parts[part].append(example)
        if len(parts[part]) < most:
            heapq.heappush(busy, (until + lengths[example] / speeds[part], rank, part))
    return parts


def widest(parts: list[list[int]], lengths: Sequence[int]) -> int:
    return max(sum(lengths[example] for example in part) for part in parts)


@dataclass(frozen=True)
class Ladder:
    size: int
    """The most examples in a micro-batch."""

    longest: int
    budget: float = math.inf
    """The most tokens in a padded micro-batch, which so has fewer examples on a higher rung."""

    sequences: int = 0
    """If not 0, the examples are packed into this many sequences."""

    rungs: tuple[int, ...] | None = None
    """The lengths to pad examples, or packed sequences, to. None allows any."""

    def shape_at(self, needed: int) -> Shape:
        """What is too long for every rung is padded to the longest example."""
        rungs = (round_up(needed, ALIGNMENT),) if self.rungs is None else self.rungs
        rung = next((rung for rung in rungs if rung >= needed), None)
        if self.sequences and rung and work(self.sequences, rung) < work(self.size, self.longest):
            return Shape(self.size, min(rung, self.longest), (self.sequences, rung))
        length = self.longest if self.sequences else max(needed, min(rung or self.longest, self.longest))
        return Shape(evenly(self.size, self.budget / length), length)

    def shape_for(self, groups: list[list[int]], lengths: Sequence[int]) -> Shape:
        """One that holds any of these groups with its filler, which copies the group's last example."""
        filled = [[lengths[i] for i in group + group[-1:] * (self.size - len(group))] for group in groups]
        count = self.sequences or self.size
        return self.shape_at(max(widest(deal(own, count), own) for own in filled))

    def passes(self, lengths: Sequence[int], processes: int) -> Iterator[Pass]:
        if self.sequences:  # only the sums matter, and even ones need the fewest rungs
            groups = deal(lengths, round_up(len(lengths) / self.size, processes), self.size)
            for start in range(0, len(groups), processes):
                yield self.shape_for(own := groups[start : start + processes], lengths), own
            return
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        while order:
            shape = self.shape_at(lengths[order[0]])
            taken, order = order[: shape.size * processes], order[shape.size * processes :]
            yield shape, [taken[process::processes] for process in range(processes)]

    def describe(self) -> str:
        listed = " or ".join("{} x {}".format(*self.shape_at(rung).computed) for rung in self.rungs or ())
        return f"{self.size} examples packed into {listed}" if self.sequences else listed


def evenly(size: int, room: float) -> int:
    """The size of the fewest equal parts that have room."""
    return math.ceil(size / math.ceil(size / int(max(1, min(size, room)))))


def choose_ladder(
    candidates: Iterable[Ladder],
    try_out: Callable[[Ladder], list[list[Shape]]],
    overhead: float,
    most_rungs: int | None,
) -> Ladder:
    """The one that costs least with its best rungs. `try_out` gives one process's shapes in each step."""

    def with_rungs(ladder: Ladder) -> Ladder:
        steps = try_out(ladder)
        if ladder.sequences:
            needs = [shape.packed[1] for step in steps for shape in step if shape.packed]
        else:
            of_examples = (shape.length for step in steps for shape in step for _ in range(shape.size))
            needs = [ladder.longest, *of_examples]
        # A shape compiles again to add to earlier gradients, and a padded one when its mask is looked at.
        graphs_of_a_rung = 1 + (max(map(len, steps)) > 1) + (not ladder.sequences)
        return replace(ladder, rungs=best_rungs(needs, most_rungs or min(5, GRAPHS // graphs_of_a_rung)))

    def cost(ladder: Ladder) -> float:
        return sum(overhead + work(*shape.computed) for step in try_out(ladder) for shape in step)

    return min(map(with_rungs, candidates), key=cost)


def best_rungs(needs: list[int], count: int) -> tuple[int, ...]:
    """The values that these are rounded up to at the least cost. Each must save 1% of it."""
    needs, price = sorted(needs), sum(needs) / 100
    served = {need: bisect_right(needs, need) for need in needs}
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, ())}  # the top rung -> the cost, and all rungs
    for _ in range(count):
        best |= {
            top: min(
                (cost + price + (served[top] - served.get(below, 0)) * top, (*rungs, top))
                for below, (cost, rungs) in best.items()
                if below < top
            )
            for top in served
        }
    return best[max(needs, default=0)][1]
