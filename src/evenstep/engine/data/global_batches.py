"""The global batch of each step: a pure function of the data, the seed, the batch size and the step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from evenstep.config import Config
from evenstep.engine.data.examples import Examples
from evenstep.lib.readers import Row


@dataclass(frozen=True)
class GlobalBatch:
    examples: Examples
    ids: np.ndarray
    """Each example's place in the data, whatever the order of this epoch."""

    epoch: int | None = None
    """None in evaluation."""

    position: dict[str, Any] | None = None
    """Where a stream goes on after this batch. Other data needs only the step."""

    rows: Sequence[Row] = ()
    """What a stream's examples came from. The rows of other data are in its split."""

    ends_epoch: bool = False
    is_last: bool = False

    counted: np.ndarray | None = None
    """Each example's targets, where they were known only once it was loaded."""

    loss_counts: Sequence[dict[str, float]] = ()
    """Each example's, if the task defines that method."""

    @property
    def targets(self) -> np.ndarray:
        return self.examples.targets if self.counted is None else self.counted

    @property
    def target_count(self) -> float:
        return whole_if_can_be(self.targets.sum())

    def counts(self, name: str) -> np.ndarray:
        """Each example's terms in the loss of this name: its targets, unless the task says otherwise."""
        own = [counts.get(name, targets) for counts, targets in zip(self.loss_counts, self.targets)]
        return np.array(own, dtype=float) if own else self.targets

    def count(self, name: str) -> float:
        """What the loss of this name is divided by."""
        return float(self.counts(name).sum()) or 1.0


def whole_if_can_be(count: float) -> float:
    """A count has a fraction only where classes have weights."""
    return float(count) if count % 1 else int(count)


def shuffled(size: int, *key: int) -> np.ndarray:
    # RandomState and not Generator: only its numbers are promised to stay the same in every NumPy.
    return np.random.RandomState(key).permutation(size)


def global_batches(examples: Examples, config: Config, first_step: int) -> Iterator[GlobalBatch]:
    """Without end. An epoch's last batch is short: nothing is repeated or dropped to fill it."""
    first_epoch, skipped = divmod(first_step, math.ceil(len(examples) / config.batch_size))
    for epoch in count(first_epoch):
        order = shuffled(len(examples), config.seed, epoch)
        for start in range(skipped * config.batch_size, len(order), config.batch_size):
            ids = order[start : start + config.batch_size]
            yield GlobalBatch(examples.take(ids), ids, epoch)
        skipped = 0


def up_to(steps: int | None, batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
    """At most `steps` batches, with the last one marked, and the last of each epoch before it."""
    batches = islice(batches, steps)
    current = next(batches, None)
    while current is not None:
        following = next(batches, None)
        if following is None:
            yield replace(current, is_last=True)
        else:
            yield replace(current, ends_epoch=following.epoch != current.epoch)
        current = following


def batches_by_length(examples: Examples, size: int) -> list[GlobalBatch]:
    """For evaluation: longest first, so that there is little padding and a lack of memory shows at once."""
    order = np.argsort(-examples.lengths, kind="stable")
    parts = [order[start : start + size] for start in range(0, len(order), size)]
    return [GlobalBatch(examples.take(ids), ids) for ids in parts]
