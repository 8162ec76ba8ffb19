"""The columns that a file has, nested ones included, with a sample of their values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.lib.readers.values import BadValue, ClassName, image_suffixes, is_empty, is_number

_BOOKKEEPING = re.compile(
    r"(.*[ ._#-])?(id|ids|idx|uid|uuid|guid)|index|row|no\.?|nr\.?|#|unnamed: \d+|__index_level_\d+__"
    r"|date|time|timestamp|created_at|url|split",
    re.IGNORECASE,
)


def plain(name: str) -> str:
    """A column's name without the differences that don't count."""
    return " ".join(name.casefold().split())


@dataclass
class Field:
    name: str
    path: tuple[str | int, ...]
    """The keys or the index that lead from a record to this column's value."""

    values: list[Any]
    """Those of the sample that aren't empty."""

    @property
    def is_bookkeeping(self) -> bool:
        """An id, a date or the like, which is used only when a flag names it."""
        if not self.name or _BOOKKEEPING.fullmatch(self.name.strip()) or re.search("[a-z]I[dD]$", self.name):
            return True
        counted = [str(value) for value in self.values]
        counts = any(counted == [str(first + n) for n in range(len(counted))] for first in (0, 1))
        return counts and len(counted) >= 5 and self.path == (0,)

    @property
    def is_numeric(self) -> bool:
        return all(is_number(value) or isinstance(value, ClassName) for value in self.values)

    @property
    def looks_like_labels(self) -> bool:
        return self.is_numeric or 2 * len({str(value) for value in self.values}) <= len(self.values)

    def holds(self, classes: tuple[str, ...]) -> bool:
        """By name or, in a table without a header, by number."""
        names, found = set(map(plain, classes)), {plain(str(v)).removesuffix(".0") for v in self.values}
        if all(map(is_number, self.values)):
            return found <= names or self.name.isdecimal()
        return bool(found & names) or isinstance(self.values[0], ClassName)

    def could_be(self, kind: str) -> bool:
        if not self.values:
            return False
        first = self.values[0]
        if kind == "text":
            return any(type(value) is str for value in self.values) and not self.is_numeric
        if kind == "image":
            named = isinstance(first, str) and Path(first).suffix.lower() in image_suffixes()
            return named or ("bytes" in first if isinstance(first, dict) else isinstance(first, bytes | Path))
        holds_dicts = isinstance(first, list) and any(isinstance(item, dict) for item in first)
        if kind == "messages":
            return holds_dicts or (isinstance(first, str) and first.startswith("[{"))
        if kind in ("words", "tags"):
            return not holds_dicts and (isinstance(first, list) or str(first).startswith("["))
        return not holds_dicts and not isinstance(first, dict | bytes | Path)


def dig(record: Any, path: tuple[str | int, ...]) -> Any:
    """The value at `path`, or None. A list of one object stands for that object."""
    value = record
    for key in path:
        if isinstance(value, list) and isinstance(key, str):
            if len(value) > 1:
                raise BadValue(
                    f"{len(value)} items have a `{key}`; a position picks one, as in `{path[0]}.0.{key}`"
                )
            value = value[0] if value else None
        if isinstance(value, dict):
            value = value[key] if key in value else _under_another_spelling(value, str(key))
        elif isinstance(value, list) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def _under_another_spelling(record: dict[str, Any], key: str) -> Any:
    return next((value for other, value in record.items() if plain(other) == plain(key)), None)


def find_fields(sample: list[Any], columns: list[str] | None) -> list[Field]:
    """The top-level columns in their order, then the nested ones."""
    if columns is not None:
        return [field_at(sample, (index,), name) for index, name in enumerate(columns)]
    paths: dict[tuple[str, ...], tuple[str, ...]] = {}
    holders: dict[tuple[str, ...], dict[int, Any]] = defaultdict(dict)  # since keys may differ by row
    for number, record in enumerate(sample):
        for path in _paths(record):
            spelling = tuple(map(plain, path))
            holders[spelling][number] = record
            # Keys that differ only by case are one column, unless a record has both.
            both = len(path) == 1 and paths.get(spelling, path) != path and paths[spelling][0] in record
            paths.setdefault(("", *path) if both else spelling, path)
    return [
        field_at(holders[tuple(map(plain, path))].values(), path, ".".join(path))
        for path in sorted(paths.values(), key=len)
    ]


def field_at(sample: Iterable[Any], path: tuple[str | int, ...], name: str) -> Field:
    values = []
    for record in sample:
        try:
            value = dig(record, path)
        except BadValue:
            continue
        if not is_empty(value) and not (isinstance(value, ClassName) and value.number < 0):
            values.append(value)
    return Field(name, path, values)


def _paths(value: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    is_image = isinstance(value, dict) and value.keys() == {"bytes", "path"}
    if isinstance(value, dict) and not is_image and len(above) < 4:
        for key, inner in value.items():
            yield (*above, key)
            yield from _paths(inner, (*above, key))
