"""From the scores of examples to a prediction for each row, and the metrics."""

import time
from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from evenstep.data.global_batches import GlobalBatch, whole_if_can_be
from evenstep.data.splits import Split
from evenstep.readers import Row
from evenstep.tasks.base import MODEL_AUX, Prediction, Task


class Evaluation:
    def __init__(self, split: Split) -> None:
        self.split, self.began, self.seconds, self.padded_tokens = split, time.perf_counter(), 0.0, 0
        self.scored: list[tuple[int, dict[str, float], Any]] = []
        """Each example's id, its losses by name, and what was predicted for it."""
        self.targets = np.zeros(len(split.examples))
        self.predictions: list[Prediction] = []
        self.metrics: dict[str, float] = {}
        """Empty if no row has a label."""

    def add(
        self,
        batch: GlobalBatch,
        ids: Tensor,
        losses: dict[str, Tensor],
        others: list[tuple[dict[int, Any], int]],
    ) -> None:
        """One gather. `others` has each process's predictions by id, and the positions that it computed."""
        self.targets[batch.ids] = batch.targets
        by_id = {number: one for predicted, _ in others for number, one in predicted.items()}
        for number, *parts in zip(ids.tolist(), *(loss.tolist() for loss in losses.values())):
            self.scored.append((number, dict(zip(losses, parts)), by_id[number]))
        self.seconds = time.perf_counter() - self.began
        self.padded_tokens += sum(tokens for _, tokens in others)

    def row_at(self, index: int) -> Row:
        """The row whose line of the predictions has this `index`."""
        return self.split.rows[self.split.originals.indices.index(index) if self.split.originals else index]

    def summarize(self, task: Task) -> dict[str, float]:
        """Fill `predictions`, in input order, and return the metrics."""
        split, scored = self.split, sorted(self.scored, key=lambda one: one[0])
        assert [one[0] for one in scored] == list(range(len(split.examples))), "each example is scored once"
        rows, targets = split.examples.rows.tolist(), self.targets.tolist()
        of_row = {index: list(group) for index, group in groupby(scored, key=lambda one: rows[one[0]])}
        sums: dict[str, float] = defaultdict(float)
        for index, row in enumerate(split.rows):
            parts = of_row.get(index, [])
            predicted = [one for _, _, one in parts]
            line: Prediction = {"index": split.originals.indices[index] if split.originals else index}
            line |= task.decode(row, predicted) if parts else {"prediction": None}
            if counted := [losses for number, losses, _ in parts if targets[number]]:
                loss = sum(value for losses in counted for value in losses.values())
                line["loss"] = loss / sum(targets[number] for number, _, _ in parts)
            for losses in counted:
                for name, value in losses.items():
                    sums[name] += value
            if split.has_gaps and "_line" in row:
                line["line"] = row["_line"]
            self.predictions.append(line)
        if not (total := whole_if_can_be(sum(targets))):
            return {}
        loss = sum(sums.values()) / total
        named = {f"loss_{name}": value / total for name, value in sums.items() if name}
        measured = task.measure(self.predictions, loss - sums.get(MODEL_AUX, 0) / total)  # for a perplexity
        return {"loss": loss, **named, **measured, "examples": len(scored), "targets": total}
