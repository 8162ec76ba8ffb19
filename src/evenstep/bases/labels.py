"""The label map: made once, from the data or from the model, and used for every split."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from evenstep.config import Config
from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers import ClassName, Row, by_class_key, class_key, locate_row
from evenstep.lib.storage import read_model_notes


class LabelMap:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exactly = {name: number for number, name in enumerate(self.names)}
        self._spellings = by_class_key(self.names)
        self._named_by_numbers = all(is_whole(name) for name in self.names)
        self.values: list[Any] = list(map(int, self.names)) if self._named_by_numbers else self.names
        """The classes as predictions show them."""

    def by_name(self, label: Any) -> int | None:
        """In any spelling, unless several classes are spelled alike."""
        if (number := self._exactly.get(name := str(label).strip())) is not None:
            return number
        alike = self._spellings.get(class_key(name), ())
        return self._exactly[alike[0]] if len(alike) == 1 else self._exactly.get(str(label))

    def find(self, label: Any) -> int | None:
        """By name. Failing that, a whole number is an index, unless the names are numbers themselves."""
        if (number := self.by_name(label)) is not None:
            return number
        is_index = is_whole(label) and not self._named_by_numbers and 0 <= int(label) < len(self.names)
        return int(label) if is_index else None

    def number(self, label: Any, row: Row) -> int:
        if (number := self.find(label)) is not None:
            return number
        where = f"{locate_row(row)}: the label {listing([label])}"
        is_numbered = isinstance(label, ClassName) and label.among <= len(self.names)
        if are_unnamed(self.names):
            if is_numbered:
                return label.number
            raise UserError(
                f"{where} is none of the model's classes, which have no names. If it has no weights for a "
                "head, train it first. Otherwise name its classes with --labels."
            )
        if is_numbered:
            raise UserError(
                f"{where} is none of the model's classes, {listing(self.names)}. If the data only calls them "
                "otherwise, give its names with --labels, in the model's order."
            )
        raise UserError(
            f"{where} was not seen in training. The labels are {listing(self.names)}. Correct the row, "
            "leave it out with --ignore_labels, or train with it among --labels."
        )


def choose_labels(
    seen: Collection[Any], config: Config, of_model: list[str] | None, is_class: Callable | None = None
) -> list[str]:
    """--labels, else a trained model's classes if they suit the data, else the data's."""
    if fixed := config.labels or config.rules.classes(seen, of_model, in_order(seen)):
        return fixed
    seen = list(filter(is_class, seen)) if is_class else seen
    declared = max((label.names for label in seen if isinstance(label, ClassName)), key=len, default=())
    names = list(dict.fromkeys([*declared, *in_order(seen)]))
    return of_model if of_model and suits(LabelMap(of_model), names, config) else names


def suits(head: LabelMap, names: list[str], config: Config) -> bool:
    """Whether to reuse a trained head. Someone else's 1,000-class head isn't reused for labels 0 and 1."""
    found = {head.find(name) for name in names}
    if None in found:
        return False
    if len(found) == len(head.names) or not all(map(is_whole, names)):
        return True
    return bool(read_model_notes(config.path_of(config.model), config.revision))


def in_order(labels: Collection[Any]) -> list[str]:
    if all(isinstance(label, ClassName) for label in labels):
        return [str(label) for label in sorted(labels, key=lambda label: label.number)]
    if all(map(is_whole, labels)):
        return sorted(set(map(str, labels)), key=int)
    return sorted(set(map(str, labels)))


def are_unnamed(names: Sequence[str]) -> bool:
    return all(name == f"LABEL_{number}" for number, name in enumerate(names))


def is_whole(label: Any) -> bool:
    text = str(label)
    return text.isascii() and text.removeprefix("-").isdigit() and str(int(text)) == text
