"""The few shapes that micro-batches may have where each new one costs a compilation, as on a TPU.

They are chosen by trying sets of bucket lengths on some of the run's own global batches.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from evenstep.lib.shapes import ALIGNMENT, Shape, deal, round_up, widest, work

GRAPHS = 6  # for the buckets. The rest of a training step takes about five


Pass = tuple[Shape, list[list[int]]]
"""One micro-batch on every process: their shape, and each one's positions in the global batch."""


@dataclass(frozen=True)
class Buckets:
    size: int
    """The most examples in a micro-batch."""

    longest: int
    budget: float = math.inf
    """The most tokens in a padded micro-batch, so longer buckets hold fewer examples."""

    sequences: int = 0
    """If not 0, the examples are packed into this many sequences."""

    lengths: tuple[int, ...] | None = None
    """The lengths to pad examples, or packed sequences, to. None allows any."""

    def shape_at(self, needed: int) -> Shape:
        """What is too long for every bucket is padded to the longest example."""
        allowed = (round_up(needed, ALIGNMENT),) if self.lengths is None else self.lengths
        bucket = next((bucket for bucket in allowed if bucket >= needed), None)
        if self.sequences and bucket and work(self.sequences, bucket) < work(self.size, self.longest):
            return Shape(self.size, min(bucket, self.longest), (self.sequences, bucket))
        length = self.longest if self.sequences else max(needed, min(bucket or self.longest, self.longest))
        return Shape(evenly(self.size, self.budget / length), length)

    def shape_for(self, groups: list[list[int]], lengths: Sequence[int]) -> Shape:
        """One that holds any of these groups with its dummy examples, which copy the group's last one."""
        filled = [[lengths[i] for i in group + group[-1:] * (self.size - len(group))] for group in groups]
        count = self.sequences or self.size
        return self.shape_at(max(widest(deal(own, count), own) for own in filled))

    def passes(self, lengths: Sequence[int], processes: int) -> Iterator[Pass]:
        if self.sequences:  # only the sums matter, and even ones need the fewest buckets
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
        listed = " or ".join(
            "{} x {}".format(*self.shape_at(bucket).computed) for bucket in self.lengths or ()
        )
        return f"{self.size} examples packed into {listed}" if self.sequences else listed


def evenly(size: int, room: float) -> int:
    """The size of the fewest equal parts that have room."""
    return math.ceil(size / math.ceil(size / int(max(1, min(size, room)))))


def choose_buckets(
    candidates: Iterable[Buckets],
    try_out: Callable[[Buckets], list[list[Shape]]],
    overhead: float,
    most_buckets: int | None,
) -> Buckets:
    """The one that costs least with its best lengths. `try_out` gives one process's shapes in each step."""

    def with_best_lengths(buckets: Buckets) -> Buckets:
        steps = try_out(buckets)
        if buckets.sequences:
            needs = [shape.packed[1] for step in steps for shape in step if shape.packed]
        else:
            of_examples = (shape.length for step in steps for shape in step for _ in range(shape.size))
            needs = [buckets.longest, *of_examples]
        # A shape compiles again to add to earlier gradients, and where only some steps do, as padded ones.
        graphs_per_bucket = 1 + (max(map(len, steps)) > 1) * (1 if buckets.sequences else 2)
        return replace(
            buckets, lengths=best_lengths(needs, most_buckets or min(5, GRAPHS // graphs_per_bucket))
        )

    def cost(buckets: Buckets) -> float:
        return sum(overhead + work(*shape.computed) for step in try_out(buckets) for shape in step)

    return min(map(with_best_lengths, candidates), key=cost)


def best_lengths(needs: list[int], count: int) -> tuple[int, ...]:
    """The values that these are rounded up to at the least cost. Each must save 1% of it."""
    needs, price = sorted(needs), sum(needs) / 100
    served = {need: bisect_right(needs, need) for need in needs}
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, ())}  # the longest -> the cost, and all lengths
    for _ in range(count):
        best |= {
            top: min(
                (cost + price + (served[top] - served.get(below, 0)) * top, (*allowed, top))
                for below, (cost, allowed) in best.items()
                if below < top
            )
            for top in served
        }
    return best[max(needs, default=0)][1]
