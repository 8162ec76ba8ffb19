"""The shape of a micro-batch, and spreading examples evenly by their lengths."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

ATTENTION_PARITY = 1500  # the length at which attention costs about as much as the rest of a layer
ALIGNMENT = 8


class Shape(NamedTuple):
    size: int
    """Examples, dummy ones included."""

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
