"""A head with one target per row: one class, several classes, or numbers. For texts and images alike."""

import logging
import re
from array import array
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from evenstep.config import Config
from evenstep.errors import UserError, listing
from evenstep.readers import Column, NamedValues, Row, as_label, locate_row
from evenstep.tasks.base import Prediction
from evenstep.tasks.shared.heads import has_head, label_names
from evenstep.tasks.shared.labels import LabelMap, choose_labels, tidied, warn_of_joined_classes

logger = logging.getLogger(__name__)

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
METRICS = {
    SINGLE: ("accuracy", "f1"),
    MULTI: ("accuracy", "f1", "f1_micro"),
    REGRESSION: ("pearson", "spearman", "mse", "mae"),
}
LABEL_NAMES = (
    *("label", "labels", "class", "category", "target", "sentiment", "intent", "score", "rating"),
    *("gold_label", "is_duplicate", "quality"),
)
LABEL = Column("label", LABEL_NAMES, "label", "label_column", is_label=True)
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0}
NUMPY_ROW = re.compile(r"\[ *(?:(?:-?\d+(?:\.\d*)?|True|False)(?:\s+|(?=\]))){2,}\]")


def fit_classes(rows: Sequence[Row], config: Config, model_config: Any) -> dict[str, Any]:
    spellings: dict[str, Any] = {}
    widths: set[int | None] = set()
    read = label_of if config.resumes_first_release or config.problem_type == SINGLE else outputs_of
    for row in rows:
        label = read(row, config)
        for one in listed(label) if config.resumes_first_release else map(tidied, listed(label)):
            spellings.setdefault(str(one), one)
        widths.add(len(label) if isinstance(label, list) else None)
    seen, first = list(spellings.values()), read(rows[0], config)
    columns = list(first.names) if isinstance(first, NamedValues) else None
    is_flags = widths != {None} and len(widths) == 1 and set(seen) <= {0, 1} and len(first) > 1

    problem = config.problem_type or guess_problem(seen, widths, bool(columns) and not is_flags, model_config)
    if problem == REGRESSION and any(isinstance(label, str) for label in seen):
        row = next(row for row in rows if any(isinstance(tidied(v), str) for v in listed(read(row, config))))
        raise UserError(
            f"{locate_row(row)}: the label {row['label']!r} is not a number, and this is a regression. "
            f"Correct it, leave it out with --ignore_labels, or set --problem_type {SINGLE} if each label is "
            "a class."
        )
    of_model = trained_labels(model_config, problem)
    if problem == REGRESSION or (problem == MULTI and is_flags):
        width = len(listed(first))
        places = of_model if of_model and len(of_model) == width else list(map(str, range(width)))
        names = config.labels or columns or (places if width > 1 else ["score"])
    else:
        names = choose_labels(seen, config, of_model)
        if columns and problem == MULTI and (len(seen) <= 2 or FLAGS.keys() & map(str.casefold, spellings)):
            logger.warning(f"The classes are the values of {listing(columns)}. For flags, write 0 and 1.")
        if set(names) <= spellings.keys():
            warn_of_joined_classes(names)
    if problem == REGRESSION:
        warn_of_scale(seen)
    if problem == SINGLE and len(names) < 2:
        raise UserError(
            f"Every training row has the label {names[0]!r}, and a classifier needs two. Check "
            "--label_column, or list all classes with --labels."
        )
    if problem == SINGLE and len(names) > max(20, len(rows) // 2) and len(names) == len(seen):
        logger.warning(f"{len(names):,} classes in {len(rows):,} rows: check --label_column, --problem_type.")
    logger.info(f"Labels: {listing(names, 6)} ({problem.replace('_', ' ')}).")
    return {"labels": names, "problem_type": problem, "lists_are_flags": is_flags}


def warn_of_scale(targets: list[float]) -> None:
    low, high = min(targets), max(targets)
    if max(-low, high) > 20 or 0 < high - low < 0.05:
        logger.warning(
            f"The targets run from {low:,g} to {high:,g}, and a head learns numbers of about unit scale. "
            "Standardize them in the file: subtract their mean, and divide by their standard deviation."
        )


def guess_problem(
    seen: list[Any], widths: set[int | None], columns_of_values: bool, model_config: Any
) -> str:
    if any(isinstance(label, float) for label in seen):
        return REGRESSION
    all_numbers = not any(isinstance(label, str) for label in seen)
    if all_numbers and (columns_of_values or trained_labels(model_config, REGRESSION)):
        return REGRESSION
    return SINGLE if widths == {None} else MULTI


class MostlyZeros(list):
    """A number for each of what may be thousands of classes. The cache stores only those that aren't 0."""

    def __init__(self, width: int, others: dict[int, float]) -> None:
        super().__init__([0.0] * width)
        for number, value in others.items():
            self[number] = value

    def __reduce__(self) -> tuple:
        return MostlyZeros, (len(self), {number: self[number] for number in compress(range(len(self)), self)})


class Classes:
    """The labels of a head, from what `fit_classes` found or else from the model's config."""

    def __init__(self, state: dict[str, Any], config: Config, model_config: Any) -> None:
        self.config = config
        self.problem = state.get("problem_type") or config.problem_type or problem_of(model_config)
        self.labels = label_map(state, config, model_config)
        # With two classes, [0, 1] may be a flag for each or both their numbers. Training decides which.
        self.lists_are_flags = state.get("lists_are_flags", getattr(model_config, "lists_are_flags", True))
        self.names = self.labels.names if self.problem == SINGLE else []
        self.metrics = METRICS[self.problem]
        self.report_kind = "other" if self.problem == REGRESSION else "classes"

    def head_settings(self) -> dict[str, Any]:
        flags = {"lists_are_flags": self.lists_are_flags} if self.problem == MULTI else {}
        return label_settings(self.labels) | {"problem_type": self.problem} | flags

    def encode(self, row: Row) -> int | list[float]:
        """A class number, or a number for each output. Zeros for a row without a label."""
        width = len(self.labels.names)
        if "label" not in row:
            return 0 if self.problem == SINGLE else [0.0] * width
        if self.problem == SINGLE:
            return self.labels.number(label_of(row, self.config), row)
        label = outputs_of(row, self.config)
        values = list(map(tidied, listed(label))) if self.problem == REGRESSION else listed(label)
        if isinstance(label, NamedValues) and {*map(self.labels.by_name, label.names)} == {*range(width)}:
            values = [value for _, value in sorted(zip(map(self.labels.by_name, label.names), values))]
        fills_outputs = len(values) == width and not any(isinstance(value, str) for value in values)
        if self.problem == REGRESSION and not fills_outputs:
            raise UserError(
                f"{locate_row(row)}: the label {label!r} isn't the {width} number(s) that this regression "
                "takes. Correct it, or check --label_column and --problem_type."
            )
        may_be_flags = width > 2 or self.lists_are_flags
        if self.problem == REGRESSION or (fills_outputs and may_be_flags and set(values) <= {0, 1}):
            return [float(value) for value in values]
        return MostlyZeros(width, {self.labels.number(value, row): 1.0 for value in values})

    def predict(self, logits: Tensor) -> dict[str, Tensor]:
        logits = logits.float()
        if self.problem == SINGLE:
            return likeliest(logits)
        if self.problem == MULTI:
            return {"prediction": logits > 0, "probability": logits.sigmoid()}
        return {"prediction": logits}

    def decode(self, row: Row, predicted: Any) -> Prediction:
        predicted = predicted if isinstance(predicted, dict) else {"prediction": predicted}
        line = predicted | {"prediction": self.readable(predicted["prediction"])}
        if self.problem == MULTI and "probability" in line:  # of each class that is predicted
            line["probability"] = array("f", compress(predicted["probability"], predicted["prediction"]))
        return line | ({"label": self.readable(self.encode(row))} if "label" in row else {})

    def readable(self, encoded: Any) -> Any:
        if self.problem == SINGLE:
            return self.labels.values[encoded]
        if self.problem == MULTI:
            return list(compress(self.labels.values, encoded))
        return encoded[0] if len(encoded) == 1 else encoded

    def of_row(self, row: Row) -> list[Any]:
        return [] if self.problem == REGRESSION else listed(self.readable(self.encode(row)))

    def metric_value(self, value: Any) -> Any:
        if self.problem == MULTI:
            flags = array("b", bytes(len(self.labels.names)))  # a byte for each class of each row
            for number in (number for number in map(self.labels.find, value) if number is not None):
                flags[number] = 1
            return flags
        return self.labels.find(value) if self.problem == SINGLE else value


def likeliest(logits: Tensor) -> dict[str, Tensor]:
    return {"prediction": logits.argmax(dim=1), "probability": logits.float().softmax(dim=1).amax(dim=1)}


def label_of(row: Row, config: Config) -> Any:
    label, separator = row["label"], config.label_separator
    if separator and not isinstance(label, list):
        return [as_label(part.strip()) for part in str(label).split(separator) if part.strip()]
    return label


def outputs_of(row: Row, config: Config) -> Any:
    """The label, with a number for each output where it spells those in another way."""
    label = label_of(row, config)
    if isinstance(label, str) and NUMPY_ROW.fullmatch(label):
        label = [as_label(number.rstrip(".")) for number in label[1:-1].split()]
    if isinstance(label, list):
        flags = [FLAGS.get(str(value).strip().casefold()) for value in label]
        if isinstance(label, NamedValues) and None not in flags:
            return NamedValues(flags, label.names)
        if len(label) > 1 and all(str(value).casefold() in ("true", "false") for value in label):
            return flags
    return label


def listed(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def label_map(state: dict[str, Any], config: Config, model_config: Any) -> LabelMap:
    """The labels that training chose or, in eval.py, the model's. There --labels renames or reorders them."""
    own = label_names(model_config)
    if config.labels and not state.get("labels") and len(config.labels) != len(own):
        raise UserError(
            f"--labels has {len(config.labels)} names, but the model's classes are {listing(own)}."
        )
    return LabelMap(state.get("labels") or config.labels or own)


def label_settings(labels: LabelMap) -> dict[str, Any]:
    numbered = dict(enumerate(labels.names))
    by_name = {name: number for number, name in numbered.items()}
    return {"id2label": numbered, "label2id": by_name, "num_labels": len(numbered)}


def problem_of(config: Any) -> str:
    return getattr(config, "problem_type", None) or (REGRESSION if config.num_labels == 1 else SINGLE)


def trained_labels(config: Any, problem: str) -> list[str] | None:
    """The classes of a model that already has a head for this kind of problem."""
    return label_names(config) if has_head(config) and problem_of(config) == problem else None
