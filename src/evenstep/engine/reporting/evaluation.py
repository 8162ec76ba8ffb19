"""From the scores of examples to a prediction for each row, and the metrics."""

import logging
import time
from collections import defaultdict
from typing import Any, Self

import numpy as np
from accelerate import Accelerator
from torch import Tensor

from evenstep.config import Config
from evenstep.engine.data.examples import name_rows
from evenstep.engine.data.global_batches import GlobalBatch, whole_if_can_be
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.gathering import on_main
from evenstep.engine.model.measuring import measure
from evenstep.lib.extensions import CROSS_ENTROPY, overrides
from evenstep.lib.host import return_freed_memory
from evenstep.lib.readers import Row
from evenstep.lib.tensors import Unwritten
from evenstep.task import Prediction, Task

logger = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, task: Task, config: Config, split: Split) -> None:
        self.task, self.config, self.split = task, config, split
        self.began, self.seconds, self.padded_tokens = time.perf_counter(), 0.0, 0
        self.targets = np.zeros(len(split.examples))
        self.losses: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(split.examples)))
        """Each example's, by name."""
        self.counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(split.examples)))
        """The terms in each of those losses."""
        self.examples_of_row = np.bincount(split.examples.rows, minlength=len(split.rows))
        self.waiting: dict[int, dict[int, Any]] = defaultdict(dict)
        """By row, what was predicted for each example, until the row has all. It may be large."""
        self.decoded: dict[int, Prediction] = {}
        self.predictions: list[Prediction] = []
        self.metrics: dict[str, float] = {}
        """Empty if no row has a label."""
        self.others: dict[str, Evaluation] = {}

    def add(
        self,
        batch: GlobalBatch,
        ids: Tensor,
        losses: dict[str, Tensor],
        others: list[tuple[dict[int, Any], int]],
    ) -> None:
        """One gather. `others` has each process's predictions by id, which are taken, and its positions."""
        assert sorted(ids.tolist()) == sorted(batch.ids.tolist()), "each example is scored once"
        self.targets[batch.ids] = batch.targets
        for name, loss in losses.items():
            self.losses[name][ids.numpy()] = loss.numpy()
            self.counts[name][batch.ids] = batch.counts(name) * (
                batch.examples.targets > 0
            )  # 0 if unlabelled
        by_id = {number: predicted.pop(number) for predicted, _ in others for number in list(predicted)}
        for number, row in zip(batch.ids.tolist(), batch.examples.rows.tolist()):
            self.waiting[row][number] = by_id[number]
            if len(self.waiting[row]) == self.examples_of_row[row]:
                predicted = [one for _, one in sorted(self.waiting.pop(row).items())]
                self.decoded[row] = self.task.decode(self.split.rows[row], predicted)
        self.seconds = time.perf_counter() - self.began
        self.padded_tokens += sum(tokens for _, tokens in others)

    def row_at(self, index: int) -> Row:
        """The row whose line of the predictions has this `index`."""
        return self.split.rows[self.split.originals.indices.index(index) if self.split.originals else index]

    def include(self, name: str, other: Self) -> None:
        """That of a further evaluation set."""
        self.others[name] = other
        self.metrics |= {f"{name}_{key}": value for key, value in other.metrics.items()}

    def finish(self, accelerator: Accelerator) -> None:
        """Compute the metrics on the main process, and give them to all."""
        return_freed_memory()
        self.metrics = on_main(accelerator, self.summarize)

    def summarize(self) -> dict[str, float]:
        """Fill `predictions`, in input order, and return the metrics."""
        split, means, row_losses = self.split, {}, np.zeros(len(self.split.rows))
        for name, loss in self.losses.items():
            counts = self.counts[name] if overrides(self.task, "loss_counts") else self.targets
            sums, terms = self.by_row(np.where(counts != 0, loss, 0)), self.by_row(counts)
            means[name] = float(sums.sum() / (terms.sum() or 1))
            row_losses += 0 if name == CROSS_ENTROPY else sums / np.where(terms != 0, terms, 1)
        self.predictions = self.lines(row_losses)
        if bad := np.flatnonzero(~np.isfinite(row_losses)).tolist():
            logger.warning(
                f"The evaluation's loss is not finite for {name_rows(self.task, split.rows, bad)}."
            )
        metrics = self.metrics_from(means) if self.targets.any() else {}
        for line in self.predictions:
            line |= {key: None for key, value in line.items() if isinstance(value, Unwritten)}
        return metrics

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.split.examples.rows, values, len(self.split.rows))

    def lines(self, row_losses: np.ndarray) -> list[Prediction]:
        split, targets, lines = self.split, self.by_row(self.targets), []
        truncated = set(split.examples.truncated_rows().tolist())
        for index, row in enumerate(split.rows):
            line: Prediction = {"index": split.originals.indices[index] if split.originals else index}
            line |= self.decoded.pop(index, {"prediction": None})
            if targets[index]:
                line["loss"] = float(row_losses[index])
            if index in truncated:
                line["truncated"] = True
            if split.has_gaps and "_line" in row:
                line["line"] = row["_line"]
            lines.append(line)
        return lines

    def metrics_from(self, means: dict[str, float]) -> dict[str, float]:
        examples, cross_entropy = self.split.examples, means.pop(CROSS_ENTROPY, None)
        loss, named = sum(means.values()), {f"loss_{name}": mean for name, mean in means.items() if name}
        unlabelled = examples.unlabelled_rows()
        scored = [self.predictions[index] for index in np.setdiff1d(range(len(self.predictions)), unlabelled)]
        measured = measure(self.task, self.config, scored, loss if cross_entropy is None else cross_entropy)
        counts = {
            "examples": int(np.isin(examples.rows, unlabelled, invert=True).sum()),
            "targets": whole_if_can_be(float(self.targets.sum())),
            "truncated": len(examples.truncated_rows()),
        }
        if self.split.seen_in_training is not None:
            counts["seen_in_training"] = self.split.seen_in_training
        return {"loss": loss, **named, **measured, **counts}
