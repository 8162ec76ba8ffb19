"""What the report says about the lines of predictions.jsonl: class scores, confusions and rows to show."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import Any

Class = str | int | None
MOST_PAIRS = 25  # of one row. Beyond that, there is no telling which class was taken for which.


@dataclass
class ClassScore:
    name: Class
    precision: float
    recall: float
    f1: float
    support: int


@dataclass
class Confusion:
    """In a multi-label row, one side is None where a class was only missed or only added."""

    label: Class
    prediction: Class
    rows: int


def class_scores(scored: list[dict]) -> list[ClassScore]:
    """Every class that is a label or a prediction of a labelled row, weakest first."""
    support: Counter[Class] = Counter()
    predicted: Counter[Class] = Counter()
    right: Counter[Class] = Counter()
    for (labels, predictions), rows in count_outcomes(scored).items():
        for name in labels:
            support[name] += rows
        for name in predictions:
            predicted[name] += rows
            right[name] += rows * (name in labels)
    scores = [
        ClassScore(
            name,
            precision=right[name] / max(predicted[name], 1),
            recall=right[name] / max(support[name], 1),
            f1=2 * right[name] / (predicted[name] + support[name]),
            support=support[name],
        )
        for name in support | predicted
    ]
    return sorted(scores, key=lambda score: (score.f1, -score.support))


def commonest_confusions(scored: list[dict], most: int) -> list[Confusion]:
    pairs: Counter[tuple[Class, Class]] = Counter()
    for (labels, predictions), rows in count_outcomes(scored).items():
        missed = [name for name in labels if name not in predictions]
        added = [name for name in predictions if name not in labels]
        is_paired = 0 < len(missed) * len(added) <= MOST_PAIRS
        for pair in (
            product(missed, added) if is_paired else (*product(missed, [None]), *product([None], added))
        ):
            pairs[pair] += rows
    return [Confusion(*pair, rows) for pair, rows in pairs.most_common(most)]


def predicted_classes(scored: list[dict]) -> list[tuple[Class, int]]:
    return Counter(name for row in scored for name in classes(row.get("prediction"))).most_common()


def count_outcomes(scored: list[dict]) -> Counter[tuple[tuple[Class, ...], tuple[Class, ...]]]:
    """How many labelled rows have each pair of labels and predictions."""
    labelled = (row for row in scored if row.get("label") is not None)
    return Counter((classes(row["label"]), classes(row.get("prediction"))) for row in labelled)


def classes(value: Any) -> tuple[Class, ...]:
    if value is None:
        return ()
    return tuple(dict.fromkeys(value)) if isinstance(value, list) else (value,)


def worst_rows(scored: list[dict], most: int) -> list[dict]:
    """The rows of highest loss, where NaN is highest of all."""
    with_loss = (row for row in scored if row.get("loss") is not None)
    return heapq.nlargest(most, with_loss, key=lambda r: math.inf if math.isnan(r["loss"]) else r["loss"])


def spread_rows(scored: list[dict], most: int) -> list[dict]:
    """Rows at even distances, since the first few of a sorted file are all alike."""
    count = min(most, len(scored))
    return [scored[i * len(scored) // count] for i in range(count)]
