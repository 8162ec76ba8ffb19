"""A head with one target per row: one class, several classes, or numbers. For texts and images alike."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.data.examples import place_of
from evenstep.data.labels import LabelMap, choose_labels
from evenstep.data.records import listing
from evenstep.data.source import Row
from evenstep.data.values import NamedValues, as_label
from evenstep.errors import UserError
from evenstep.tasks.base import Batch, Line
from evenstep.tasks.pretrained import Pretrained

logger = logging.getLogger(__name__)

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class Classifier(Pretrained):
    def fit(self, rows: Sequence[Row]) -> dict[str, Any]:
        seen: set[Any] = set()
        widths: set[int | None] = set()
        for row in rows:
            label = self.label_of(row)
            seen.update(listed(label))
            widths.add(len(label) if isinstance(label, list) else None)
        first = self.label_of(rows[0])
        columns = list(first.names) if isinstance(first, NamedValues) else None
        is_flags = widths != {None} and len(widths) == 1 and seen <= {0, 1} and len(first) > 1

        problem = self.config.problem_type or self.guess_problem(seen, widths, bool(columns) and not is_flags)
        if problem == REGRESSION and any(isinstance(label, str) for label in seen):
            row = next(row for row in rows if any(isinstance(v, str) for v in listed(self.label_of(row))))
            raise UserError(
                f"{place_of(row)}: the label {row['label']!r} is not a number, and this is a regression. "
                f"Correct it, or set --problem_type {SINGLE} if each label is a class."
            )
        if problem == REGRESSION or (problem == MULTI and is_flags):
            width = len(first) if isinstance(first, list) else 1
            names = (
                self.config.labels or columns or ([str(i) for i in range(width)] if width > 1 else ["score"])
            )
        else:
            names = choose_labels(seen, self.config.labels, trained_labels(self.model_config, problem))
        if problem == SINGLE and len(names) < 2:
            raise UserError(
                f"Every training row has the label {names[0]!r}, and a classifier needs two. Check "
                "--label_column, or list all classes with --labels."
            )
        if problem == SINGLE and len(names) > max(20, len(rows) // 2):
            logger.warning(
                f"{len(names):,} classes in {len(rows):,} rows: check --label_column, --problem_type."
            )
        logger.info(f"Labels: {listing(names, 6)} ({problem.replace('_', ' ')}).")
        return {"labels": names, "problem_type": problem, "lists_are_flags": is_flags}

    def guess_problem(self, seen: set[Any], widths: set[int | None], columns_of_values: bool) -> str:
        if any(isinstance(label, float) for label in seen):
            return REGRESSION
        all_numbers = not any(isinstance(label, str) for label in seen)
        if all_numbers and (columns_of_values or trained_labels(self.model_config, REGRESSION)):
            return REGRESSION
        return SINGLE if widths == {None} else MULTI

    @cached_property
    def problem(self) -> str:
        return self.state.get("problem_type") or self.config.problem_type or problem_of(self.model_config)

    @cached_property
    def labels(self) -> LabelMap:
        return LabelMap(self.state.get("labels") or label_names(self.model_config))

    @property
    def metrics(self) -> Sequence[str]:  # type: ignore[override]
        extra = ("f1_micro",) if self.problem == MULTI else ()
        return (
            ("pearson", "spearman", "mse", "mae")
            if self.problem == REGRESSION
            else ("accuracy", "f1", *extra)
        )

    @property
    def report_kind(self) -> Any:  # type: ignore[override]
        return "other" if self.problem == REGRESSION else "classes"

    def head_settings(self) -> dict[str, Any]:
        flags = {"lists_are_flags": self.lists_are_flags} if self.problem == MULTI else {}
        return label_settings(self.labels) | {"problem_type": self.problem} | flags

    @cached_property
    def lists_are_flags(self) -> bool:
        """With two classes, [0, 1] may be a flag for each or both their numbers. Training decides."""
        return self.state.get("lists_are_flags", getattr(self.model_config, "lists_are_flags", True))

    def label_of(self, row: Row) -> Any:
        label, separator = row["label"], self.config.label_separator
        if separator and not isinstance(label, list):
            return [as_label(part.strip()) for part in str(label).split(separator) if part.strip()]
        return label

    def encode_label(self, row: Row) -> int | list[float]:
        """A class number, or a number for each output. Zeros for a row without a label."""
        width = len(self.labels.names)
        if "label" not in row:
            return 0 if self.problem == SINGLE else [0.0] * width
        label = self.label_of(row)
        if self.problem == SINGLE:
            return self.labels.number(label, row)
        values = listed(label)
        fills_outputs = len(values) == width and not any(isinstance(value, str) for value in values)
        if self.problem == REGRESSION and not fills_outputs:
            raise UserError(
                f"{place_of(row)}: the label {label!r} isn't the {width} number(s) that this regression "
                "takes. Correct it, or check --label_column and --problem_type."
            )
        may_be_flags = width > 2 or self.lists_are_flags
        if self.problem == REGRESSION or (fills_outputs and may_be_flags and set(values) <= {0, 1}):
            return [float(value) for value in values]
        present = {self.labels.number(value, row) for value in values}
        return [float(number in present) for number in range(width)]

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        logits, labels = output.float(), batch["labels"]
        if self.problem == SINGLE:
            return functional.cross_entropy(logits, labels, reduction="none")
        compare = (
            functional.mse_loss if self.problem == REGRESSION else functional.binary_cross_entropy_with_logits
        )
        return compare(logits, labels, reduction="none").mean(dim=1)

    def predict(self, model: nn.Module, output: Tensor, batch: Batch) -> Tensor:
        if self.problem == SINGLE:
            return torch.argmax(output, dim=1)
        return output > 0 if self.problem == MULTI else output.float()

    def decode(self, row: Row, predicted: list[Any]) -> Line:
        line = {"prediction": self.readable(predicted[0])}
        return line | ({"label": self.readable(self.encode_label(row))} if "label" in row else {})

    def readable(self, encoded: Any) -> Any:
        if self.problem == SINGLE:
            return self.labels.value(encoded)
        if self.problem == MULTI:
            return [self.labels.value(number) for number, present in enumerate(encoded) if present]
        return encoded[0] if len(encoded) == 1 else encoded

    def classes_of(self, row: Row) -> list[Any]:
        return [] if self.problem == REGRESSION else listed(self.readable(self.encode_label(row)))

    def metric_value(self, value: Any) -> Any:
        if self.problem == MULTI:
            present = {self.labels.find(label) for label in value}
            return [int(number in present) for number in range(len(self.labels.names))]
        return self.labels.find(value) if self.problem == SINGLE else value


def listed(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def label_names(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]


def label_settings(labels: LabelMap) -> dict[str, Any]:
    numbered = dict(enumerate(labels.names))
    return {"id2label": numbered, "label2id": {name: number for number, name in numbered.items()}}


def problem_of(config: Any) -> str:
    return getattr(config, "problem_type", None) or (REGRESSION if config.num_labels == 1 else SINGLE)


def trained_labels(config: Any, problem: str) -> list[str] | None:
    """The classes of a model that already has a head for this kind of problem."""
    has_head = any(name.endswith("Classification") for name in config.architectures or ())
    return label_names(config) if has_head and problem_of(config) == problem else None
