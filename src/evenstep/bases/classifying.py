"""A head with one target per row: one class, several classes, or numbers. For texts and images alike."""

import logging
import re
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor, nn

from evenstep.bases.heads import has_head, label_names
from evenstep.bases.labels import LabelMap, choose_labels
from evenstep.bases.pretrained import Pretrained
from evenstep.config import Config
from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers import ClassName, Column, NamedValues, Row, class_key, locate_row, read_number
from evenstep.task import Batch, Prediction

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
CLASS_COLUMN = re.compile(r"label|class|categor|intent|topic", re.IGNORECASE)


def fit_classes(rows: Sequence[Row], config: Config, model_config: Any) -> dict[str, Any]:
    """The kind of problem and the names of the outputs, from labels that the reader has typed by column."""
    distinct: dict[str, Any] = {}
    widths: set[int | None] = set()
    for row in rows:
        label = label_of(row, config)
        for one in listed(label):
            distinct.setdefault(str(one), one)
        widths.add(len(label) if isinstance(label, list) else None)
    seen, first = list(distinct.values()), label_of(rows[0], config)
    columns = list(first.names) if isinstance(first, NamedValues) else None
    is_flags = widths != {None} and len(widths) == 1 and set(seen) <= {0, 1} and len(first) > 1

    problem = config.problem_type or guess_problem(seen, widths, bool(columns) and not is_flags, model_config)
    of_model = trained_labels(model_config, problem)
    if problem == REGRESSION or (problem == MULTI and is_flags):
        width = len(listed(first))
        places = of_model if of_model and len(of_model) == width else list(map(str, range(width)))
        names = config.labels or columns or (places if width > 1 else ["score"])
    else:
        names = choose_labels(seen, config, of_model)
    if problem == SINGLE and len(names) < 2:
        raise UserError(
            f"Every training row has the label {names[0]!r}, and a classifier needs two. Check "
            "--label_column, or list all classes with --labels."
        )
    is_settled = config.problem_type or config.labels or not config.rules.strict or names == of_model
    if problem == SINGLE and not (is_settled or isinstance(first, ClassName)):
        refuse_unlikely_classes(names, rows, config)
    logger.info(f"Labels: {listing(names, 6)} ({problem.replace('_', ' ')}).")
    state: dict[str, Any] = {"labels": names, "problem_type": problem, "lists_are_flags": is_flags}
    if problem == REGRESSION and config.rules.standardizes_targets:
        targets = np.array([as_targets(row, config, names) for row in rows])
        spread = [std or abs(mean) or 1.0 for mean, std in zip(targets.mean(axis=0), targets.std(axis=0))]
        state |= {"target_mean": targets.mean(axis=0).tolist(), "target_std": list(map(float, spread))}
    return state


def guess_problem(
    seen: list[Any], widths: set[int | None], columns_of_values: bool, model_config: Any
) -> str:
    if any(isinstance(label, float) for label in seen):
        return REGRESSION
    all_numbers = not any(isinstance(label, str) for label in seen)
    if all_numbers and (columns_of_values or trained_labels(model_config, REGRESSION)):
        return REGRESSION
    return SINGLE if widths == {None} else MULTI


def refuse_unlikely_classes(names: list[str], rows: Sequence[Row], config: Config) -> None:
    """Numbers are classes if they count up from 0 or 1, are at most 10, or are in a column like `label`."""
    numbers, columns = list(map(read_number, names)), config.trained_on.get("labels", ["label"])
    where = f"{rows[0].get('_file', 'The training data')}, column {listing(columns)}"
    if len(names) > max(20, len(rows) // 2):
        raise UserError(
            f"{where}: {len(rows):,} rows have {len(names):,} different labels. Check --label_column, or add "
            f"--problem_type {REGRESSION if None not in numbers else SINGLE} if that is what they are for."
        )
    if None in numbers or any(map(CLASS_COLUMN.search, columns)):
        return
    values = sorted(filter(None, numbers))  # without 0
    if values != list(range(1, len(values) + 1)) and max(map(abs, values)) > 10:
        raise UserError(
            f"{where}: {listing(names, 4)} may be amounts or classes. Add --problem_type {REGRESSION} or "
            f"--problem_type {SINGLE}."
        )


def as_targets(row: Row, config: Config, names: list[str]) -> list[float]:
    """A regression's numbers, in the order of its outputs."""
    values = in_order_of(names, label_of(row, config))
    if len(values) != len(names) or any(isinstance(value, str) for value in values):
        raise UserError(
            f"{locate_row(row)}: the label {row['label']!r} isn't the {len(names)} number(s) that this "
            "regression takes. Correct it, or check --label_column and --problem_type."
        )
    return list(map(float, values))


def in_order_of(names: list[str], label: Any) -> list[Any]:
    """Columns that are named as the outputs are matched by name, and others by place."""
    keys = list(map(class_key, label.names)) if isinstance(label, NamedValues) else []
    if keys and sorted(keys) == sorted(map(class_key, names)):
        return [label[keys.index(class_key(name))] for name in names]
    return listed(label)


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
        self.target_mean = state.get("target_mean")
        """Set while a regression is trained. See heads.py."""
        self.target_std = state.get("target_std") or getattr(model_config, "target_std", None) or [1.0]
        self.metrics = METRICS[self.problem]
        self.report_kind = "other" if self.problem == REGRESSION else "classes"

    def head_settings(self) -> dict[str, Any]:
        flags = {"lists_are_flags": self.lists_are_flags} if self.problem == MULTI else {}
        scale = {"target_mean": self.target_mean, "target_std": self.target_std} if self.target_mean else {}
        return label_settings(self.labels) | {"problem_type": self.problem} | flags | scale

    def in_deviations(self, values: Tensor) -> Tensor:
        """A regression's loss is in standard deviations of its targets, whatever the file's units are."""
        return values / values.new_tensor(self.target_std)

    def encode(self, row: Row) -> int | list[float]:
        """A class number, or a number for each output. Zeros for a row without a label."""
        width = len(self.labels.names)
        if "label" not in row:
            return 0 if self.problem == SINGLE else [0.0] * width
        if self.problem == SINGLE:
            return self.labels.number(label_of(row, self.config), row)
        if self.problem == REGRESSION:
            return as_targets(row, self.config, self.labels.names)
        values = in_order_of(self.labels.names, label_of(row, self.config))
        if len(values) == width and (width > 2 or self.lists_are_flags) and set(values) <= {0, 1}:
            return [float(value) for value in values]
        return MostlyZeros(width, {self.labels.number(value, row): 1.0 for value in values})

    def predict(self, logits: Tensor, metrics: Sequence[str] = ()) -> dict[str, Tensor]:
        logits = logits.float()
        if self.problem == SINGLE:
            return likeliest(logits, metrics)
        if self.problem == MULTI:
            each = logits.sigmoid()
            return {"prediction": logits > 0, "probability": each} | for_ranking(each, metrics)
        return {"prediction": logits}

    def decode(self, row: Row, predicted: dict[str, Any]) -> Prediction:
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


def likeliest(logits: Tensor, metrics: Sequence[str]) -> dict[str, Tensor]:
    each = logits.float().softmax(dim=1)
    return {"prediction": logits.argmax(dim=1), "probability": each.amax(dim=1)} | for_ranking(each, metrics)


def for_ranking(probabilities: Tensor, metrics: Sequence[str]) -> dict[str, Tensor]:
    """Those of all classes are kept only if a metric needs them, since there may be thousands."""
    return {"probabilities": probabilities} if "roc_auc" in metrics else {}


def label_of(row: Row, config: Config) -> Any:
    label, separator = config.rules.label(row["label"], config), config.label_separator
    is_joined = separator and isinstance(label, str)  # only from a task's own `read`
    return label.split(separator) if is_joined else label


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


class Classifier(Pretrained):
    """What the text classifier and the image classifier share."""

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.state, self.config, self.model_config)

    metrics: Any = property(lambda self: self.classes.metrics)
    class_names: Any = property(lambda self: self.classes.names)
    report_kind: Any = property(lambda self: self.classes.report_kind)

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        return fit_classes(rows, self.config, self.model_config)

    def head_settings(self) -> dict[str, Any]:
        return self.classes.head_settings()

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.classes.predict(logits, self._metric_names)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        return self.classes.decode(row, predicted[0])

    def metric_value(self, value: Any) -> Any:
        return self.classes.metric_value(value)

    def classes_of(self, row: Row) -> list[Any]:
        return self.classes.of_row(row)
