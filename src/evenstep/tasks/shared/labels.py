"""The label map: made once, from the data or from the model, and used for every split."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from evenstep.config import Config
from evenstep.errors import UserError, listing
from evenstep.readers import ClassName, Row, as_label, locate_row
from evenstep.storage import read_model_notes

logger = logging.getLogger(__name__)

PLACEHOLDER = re.compile(r"#?n/?a|<na>|nan|null|[-?.\u2013\u2014]+|#[a-z/0]+[!?]", re.IGNORECASE)
FULL_WIDTH = {ord(sign) + 0xFEE0: sign for sign in "0123456789.+-"}


class LabelMap:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exactly = {name: number for number, name in enumerate(self.names)}
        self._in_any_case = by_case(self._exactly)
        self._named_by_numbers = all(is_whole(name) for name in self.names)
        self._guessed: set[str] = set()
        self.values: list[Any] = list(map(int, self.names)) if self._named_by_numbers else self.names
        """The classes as predictions show them."""

    def by_name(self, label: Any) -> int | None:
        if (number := self._exactly.get(spelling(label))) is not None:
            return number
        alike = self._in_any_case.get(str(tidied(label)).casefold(), ())
        tried = (str(label), str(tidied(label)), *(alike if len(alike) == 1 else ()))
        return next((self._exactly[name] for name in tried if name in self._exactly), None)

    def find(self, label: Any) -> int | None:
        """By name. Failing that, a whole number is an index, unless the names are numbers themselves."""
        if (number := self.by_name(label)) is not None:
            return number
        is_index = is_whole(label) and not self._named_by_numbers and 0 <= int(label) < len(self.names)
        return int(label) if is_index else None

    def number(self, label: Any, row: Row) -> int:
        if (number := self.find(label)) is not None:
            return number
        if (number := self.guess(label)) is None:
            raise UserError(
                f"{locate_row(row)}: the label {listing([label])} was not seen in training. The labels are "
                f"{listing(self.names)}. Correct the row, leave it out with --ignore_labels, or train with "
                "it among --labels."
            )
        if str(label) not in self._guessed and not are_unnamed(self.names):
            self._guessed.add(str(label))
            logger.warning(
                f"No class is named {listing([label])}, so by its number it is taken for "
                f"{listing([self.names[number]])}. If that is wrong, name the model's classes with --labels."
            )
        return number

    def guess(self, label: Any) -> int | None:
        """A data set's own number for a class, or the same number in another spelling."""
        if isinstance(label, ClassName):
            return label.number if label.among <= len(self.names) and not self._named_by_numbers else None
        if isinstance(label, int | float):
            return next((number for name, number in self._exactly.items() if value_of(name) == label), None)
        return None


def choose_labels(seen: Collection[Any], config: Config, of_model: list[str] | None) -> list[str]:
    """--labels, else a trained model's classes if they suit the data, else the data's."""
    if config.labels:
        return config.labels
    if config.resumes_first_release:
        return as_first_released(seen, of_model)
    declared = max((label.names for label in seen if isinstance(label, ClassName)), key=len, default=())
    names = list(dict.fromkeys([*declared, *in_order(seen)]))
    if of_model and suits(LabelMap(of_model), names, config):
        return of_model
    warn_of_odd_classes(names)
    return names


def suits(head: LabelMap, names: list[str], config: Config) -> bool:
    """Folders 0 and 1 are hardly the first two of another party's thousand classes."""
    found = {head.find(name) for name in names}
    if None in found:
        return False
    if len(found) == len(head.names) or not all(map(is_whole, names)):
        return True
    return bool(read_model_notes(config.model, config.revision))


def in_order(labels: Collection[Any]) -> list[str]:
    if all(isinstance(label, ClassName) for label in labels):
        return [str(label) for label in sorted(labels, key=lambda label: label.number)]
    if all(map(is_whole, labels)):
        return sorted(set(map(str, labels)), key=int)
    return sorted(set(map(spelling if any(isinstance(label, float) for label in labels) else str, labels)))


def tidied(label: Any) -> Any:
    """Without outer spaces, which JSON keeps, and as a number if it is one in full-width digits."""
    if type(label) is not str:
        return label
    narrow = label.translate(FULL_WIDTH)
    return (
        as_label(narrow)
        if narrow != label and re.fullmatch(r"\s*[-+]?\d+(\.\d+)?\s*", narrow)
        else label.strip()
    )


def spelling(label: Any) -> str:
    return getattr(label, "text", str(label))


def as_first_released(seen: Collection[Any], of_model: list[str] | None) -> list[str]:
    """Release 0.1.0 didn't record a run's labels. It matched by exact name or number, and lost spelling."""
    seen = [label + 0 if hasattr(label, "text") else label for label in seen]
    names = set(of_model or ())
    numbers = set() if all(map(is_whole, names)) else set(map(str, range(len(names))))
    is_kept = all(str(label) in names or str(getattr(label, "number", label)) in numbers for label in seen)
    return of_model if of_model and is_kept else in_order(seen)


def by_case(names: Collection[str]) -> dict[str, list[str]]:
    """Names that differ only by case, together."""
    groups = defaultdict(list)
    for name in names:
        groups[name.casefold()].append(name)
    return groups


def warn_of_odd_classes(names: list[str]) -> None:
    for alike in by_case(names).values():
        if len(alike) > 1:
            logger.warning(
                f"The labels {listing(alike)} differ only by case, and are separate classes. "
                "Spell them alike if they are one."
            )
    # -1 is a class on a scale around 0, such as -1, 0, 1 or -2 to 2.
    is_scale = "-2" in names or set(names) <= {"-1", "0", "1"}
    odd = [n for n in names if PLACEHOLDER.fullmatch(n) or (n in ("-1", "-100") and not is_scale)]
    if odd and len(odd) < len(names):
        logger.warning(
            f"{listing(odd)} may stand for a missing label, but is trained as a class. To leave such rows "
            f"out, add --ignore_labels {shlex.join(odd)}"
        )


def warn_of_joined_classes(names: list[str]) -> None:
    known = set(names)
    for separator in "|;,+/":
        for name in names:
            parts = [part.strip() for part in name.split(separator)]
            if len(parts) > 1 and all(parts) and (separator == "|" or known.intersection(parts)):
                logger.warning(
                    f"{listing([name])} is one class. If it is several, add --label_separator '{separator}'"
                )
                return


def are_unnamed(names: Sequence[str]) -> bool:
    return all(name == f"LABEL_{number}" for number, name in enumerate(names))


def value_of(name: str) -> Any:
    return as_label(name, decimal_comma=True) if name[-1:].isdigit() else None


def is_whole(label: Any) -> bool:
    text = str(label)
    return text.isascii() and text.removeprefix("-").isdigit() and str(int(text)) == text
