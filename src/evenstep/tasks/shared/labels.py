"""The label map: made once, from the training rows or from the model, and used for every split."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.readers import ClassName, Row, locate_row

logger = logging.getLogger(__name__)


class LabelMap:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._named_by_numbers = all(is_whole(name) for name in self.names)

    def find(self, label: Any) -> int | None:
        """By name. Failing that, a whole number is an index, unless the names are numbers themselves."""
        if (number := self._numbers.get(str(label))) is not None:
            return number
        index = label.number if isinstance(label, ClassName) else int(label) if is_whole(label) else -1
        return index if 0 <= index < len(self.names) and not self._named_by_numbers else None

    def number(self, label: Any, row: Row) -> int:
        if (number := self.find(label)) is not None:
            return number
        same_letters = [name for name in self.names if name.casefold() == str(label).casefold()]
        fix = "Correct or remove the row, or train with it among --labels."
        if same_letters:
            fix = f"It differs only by case from {same_letters[0]!r}: spell them alike."
        raise UserError(
            f"{locate_row(row)}: the label {label!r} was not seen in training. "
            f"The labels are {listing(self.names)}. {fix}"
        )

    def value(self, number: int) -> str | int:
        """A class as predictions show it."""
        return int(self.names[number]) if self._named_by_numbers else self.names[number]


def choose_labels(seen: Iterable[Any], given: list[str] | None, of_model: list[str] | None) -> list[str]:
    """--labels, else a trained model's classes if they cover the data, else the data's, sorted."""
    seen = set(seen)
    if given:
        return given
    if of_model and all(LabelMap(of_model).find(label) is not None for label in seen):
        return of_model
    if all(isinstance(label, ClassName) for label in seen):
        names = [str(label) for label in sorted(seen, key=lambda label: label.number)]
    else:
        names = sorted({str(label) for label in seen}, key=int if all(map(is_whole, seen)) else str)
    spellings = defaultdict(list)
    for name in names:
        spellings[name.casefold()].append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            logger.warning(
                f"The labels {listing(alike)} differ only by case, and are separate classes. "
                "Spell them alike if they are one."
            )
    return names


def is_whole(label: Any) -> bool:
    text = str(label)
    return text.isascii() and text.removeprefix("-").isdigit() and str(int(text)) == text
