"""One cell of a label column, and its value once it is known what the column holds."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, Literal

import regex

from evenstep.lib.errors import listing
from evenstep.lib.readers.number_formats import EITHER, POINT, read_number
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.values import BadValue, ClassName, NamedValues, as_text, is_empty, spelled_list

Cell = str | list[str] | None
"""A label or several, as text. A blank is "", and None is a label that is known to be missing."""

FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x", "✓", "✔"), 1) | dict.fromkeys(
    ("0", "false", "no", "n"), 0
)
_SPREADSHEET_ERROR = re.compile(r"#(N/[AD]|NV|[¡¿]?[A-Z_]+(/0)?!|[¡¿]?N(AME|OM|OMBRE|OME)\?|#+)|Err:\d{3}")
_NUMPY_ROW = re.compile(r"\[ *(?:(?:-?\d+(?:\.\d*)?|True|False)(?:\s+|(?=\]))){2,}\]")
_UNSEEN = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]|(?<=\p{L})_(?=\p{L})")


@lru_cache(maxsize=8192)
def class_key(name: str) -> str:
    """The same for spellings that differ in case, spacing, width, invisible characters or a full stop."""
    key = _UNSEEN.sub("", unicodedata.normalize("NFKC", name)).casefold()
    return key.rstrip(".。") or key


def by_class_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(class_key(name), []).append(name)
    return groups


@lru_cache(maxsize=8192)
def as_flag(text: str) -> int | None:
    number = read_number(text, EITHER)
    return FLAGS.get(class_key(text) if number is None else str(number))


def as_label_cell(value: Any, source: Source) -> Cell:
    if isinstance(value, NamedValues):
        parts = [_as_part(part, source) for part in value]
        return None if None in parts else NamedValues(parts, value.names)
    if type(value) is str:
        if value.startswith("["):
            value = value[1:-1].split() if _NUMPY_ROW.fullmatch(value) else spelled_list(value, or_else=value)
        if (separator := source.label_separator) and type(value) is str and _as_part(value, source):
            value = [part for part in value.split(separator) if part.strip()]
    if not isinstance(value, list):
        part = _as_part(value, source)
        return [part] if part and source.label_separator else part
    parts = [_as_part(item, source) for item in value]
    if "" in parts:
        raise BadValue(f"the list {str(value)[:60]} has an empty label")
    return [part for part in parts if part] or (None if parts else [])


def _as_part(value: Any, source: Source) -> str | None:
    if is_empty(value):
        return ""
    if isinstance(value, ClassName):
        return None if value.number < 0 or value in source.ignore_labels else value
    if not isinstance(value, str | int | float | Decimal):
        raise BadValue(f"{str(value)[:60]} is not a label")
    return _tidied(str(as_text(value)), source.ignore_labels)


@lru_cache(maxsize=8192)
def _tidied(text: str, ignored: tuple[str, ...]) -> str | None:
    # An accent can be stored in two ways, which would be two classes that look alike.
    text = unicodedata.normalize("NFC", text).strip()
    is_ignored = re.sub(r"[.,]0+$", "", class_key(text)) in map(class_key, ignored) or text in ignored
    return None if is_ignored or _SPREADSHEET_ERROR.fullmatch(text) else text if class_key(text) else ""


@dataclass
class LabelColumn:
    holds: Literal["classes", "whole numbers", "numbers", "flags"]
    classes: list[str] = field(default_factory=list)
    """Their names, where it holds classes."""

    marks: str = POINT
    blank_is_none: bool = False
    """Whether a blank says that no label applies, and not that the label is unknown."""

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        return by_class_key(self.classes)

    def value_of(self, cell: Cell) -> Any:
        """None for a row without a label."""
        if isinstance(cell, NamedValues):
            return self._of_columns(cell)
        if isinstance(cell, list):
            return list(map(self._of_part, cell))
        return self._of_part(cell) if cell else [] if cell == "" and self.blank_is_none else None

    def _of_columns(self, cell: NamedValues) -> list[Any] | None:
        if self.holds == "classes":
            return [self._of_part(part) for part in cell if part]
        if all(cell) or self.blank_is_none:
            return NamedValues([self._of_part(part) if part else 0 for part in cell], cell.names)
        if self.holds == "flags" and any(cell):
            raise BadValue(
                f"{listing([cell.names[cell.index('')]])} is blank, which may mean no or unknown, since "
                "other rows spell out their no. Fill it in, or leave all of the row's flags blank"
            )
        return None

    def _of_part(self, text: str) -> Any:
        if isinstance(text, ClassName):
            return text
        if self.holds == "classes":
            alike = self.spellings.get(class_key(text), ())
            return alike[0] if len(alike) == 1 else text
        value = as_flag(text) if self.holds == "flags" else read_number(text, self.marks)
        if value is None:
            raise BadValue(
                f"`{text[:60]}` is not a number, as the column's other labels are. Correct it, or leave it "
                "out with --ignore_labels"
            )
        return float(value) if self.holds == "numbers" else value
