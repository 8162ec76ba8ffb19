"""What each built-in metric takes. It is checked before anything is cast, or 0.9 would be class 0."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Inputs(NamedTuple):
    kind: str
    description: str
    fit: Callable[[list, list], bool]


def as_numbers(predictions: list, references: list) -> np.ndarray | None:
    """Both in one array, or None unless every row is a number or an array of numbers of one shape."""
    try:
        values = np.array([predictions, references])
    except ValueError:
        return None
    return values if values.dtype.kind in "biuf" else None


def are_numbers(predictions: list, references: list) -> bool:
    return as_numbers(predictions, references) is not None


def are_classes(predictions: list, references: list) -> bool:
    values = as_numbers(predictions, references)
    if values is None or values.ndim > 3:
        return False
    if values.ndim == 3:
        return bool(((values == 0) | (values == 1)).all())
    return bool((values == np.floor(values.astype(float))).all())


def are_scores(predictions: list, references: list) -> bool:
    """Not class numbers, which would rank the rows as if the model were sure of each."""
    if not (are_numbers(predictions, predictions) and are_classes(references, references)):
        return False
    scores, true = np.array(predictions), np.array(references)
    is_flagged = scores.size == true.size and true.min() >= 0 and true.max() <= 1
    is_numbered = (scores.ndim, true.ndim) == (2, 1) and 0 <= true.min() <= true.max() < scores.shape[1]
    return scores.dtype.kind == "f" and (is_flagged or is_numbered)


def are_texts(predictions: list, references: list) -> bool:
    return is_list_of_strings(predictions) and is_list_of_strings(references)


def are_tags(predictions: list, references: list) -> bool:
    return all(
        is_list_of_strings(predicted) and is_list_of_strings(true) and len(predicted) == len(true)
        for predicted, true in zip(predictions, references)
    )


def is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


CLASSES = Inputs("classes", "class numbers, or lists of 0 and 1 for multi-label rows", are_classes)
NUMBERS = Inputs("numbers", "numbers, or equally long lists of numbers", are_numbers)
SCORES = Inputs("scores", "a score for each class, as `probabilities` in a row's line", are_scores)
INPUTS_OF = {
    **dict.fromkeys(("accuracy", "f1", "f1_micro", "precision", "recall", "matthews_correlation"), CLASSES),
    **dict.fromkeys(("pearson", "spearman", "mse", "mae"), NUMBERS),
    "roc_auc": SCORES,
    **dict.fromkeys(("bleu", "chrf", "rouge", "wer"), Inputs("texts", "texts", are_texts)),
    "seqeval": Inputs("tags", "lists of tags, one for each word", are_tags),
}
