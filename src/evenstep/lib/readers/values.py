"""One value of a record, as the kind of value that a task asked for.

Each `as_...` function gives None for an empty value and raises BadValue for one that it can't read.
"""

import ast
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, Self

from evenstep.lib.errors import listing

Images = dict[str, list[Path]]

_WHOLE = r"[+-]?(?:0|[1-9][0-9]{0,17})"
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}"
_DECIMAL = re.compile(rf"(?:{_WHOLE}(?:[.,][0-9]+)?|[+-]?\.[0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?")
_GROUPED = re.compile(rf"{_THOUSANDS}([,.' \xa0\u202f])[0-9]{{3}}(?:\1[0-9]{{3}})*(?!\1)[.,][0-9]+")


class BadValue(Exception):
    """Says what is wrong with a value. The reader adds the file and the line."""


class ClassName(str):
    """The name of a class that the data set also numbers."""

    number: int
    among: int
    """How many classes the data set has."""

    names: tuple[str, ...]
    """All of them. Only a file's first rows carry these, since every row is stored by itself."""

    def __new__(cls, name: str, number: int, among: int = 0, names: tuple[str, ...] = ()) -> Self:
        self = super().__new__(cls, name)
        self.number, self.among, self.names = number, among, names
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassName, (str(self), self.number, self.among, self.names)


class Line(str):
    """A line of a text file that is kept whole, with its line break. An empty one ends the file."""


class Formula(str):
    """A spreadsheet's formula whose result the file doesn't hold."""


class NamedValues(list[Any]):
    """The labels of one row, from several columns."""

    def __init__(self, values: list[Any], names: tuple[str, ...]) -> None:
        super().__init__(values)
        self.names = names


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    # pandas writes a missing value as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_number(value: Any) -> bool:
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        return bool(_DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text))
    return isinstance(value, int | float | Decimal)


def as_text(value: Any) -> str | None:
    if is_empty(value) and not isinstance(value, Line):
        return None
    if not isinstance(value, str):
        if isinstance(value, list | dict | bytes):
            raise BadValue(f"{str(value)[:60]} is not a text")
        return str(value).lower() if isinstance(value, bool) else str(value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            # A tokenizer would crash on it, with no word of where it came from.
            raise BadValue(f"{value[error.start]!a} is half of a character; remove it") from None
    return value


def spelled_list(value: Any, or_else: Any = None) -> Any:
    """The list that a table's cell spells out in JSON or Python."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return or_else
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        items = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return or_else
    # NumPy prints ['a' 'b'], which Python would silently read as ['ab'].
    if isinstance(items, list) and _joins_strings(value):
        raise BadValue(f"the list {value[:60]} has no commas between its items; save it as JSON")
    return items if isinstance(items, list) else or_else


def _joins_strings(code: str) -> bool:
    marked = re.sub(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", "\0", code)
    return bool(re.search(r"\0\s*\0", marked))


def as_list(value: Any) -> list[Any] | None:
    if is_empty(value):
        return None
    items = value if isinstance(value, list) else spelled_list(value)
    if items is None:
        raise BadValue(f"`{str(value)[:60]}` is not a list")
    return items or None


def is_prose(value: Any) -> bool:
    """A text, and no list that a table's cell spells out, whole or damaged."""
    return isinstance(value, str) and not (value.startswith("[") and value.endswith("]"))


def as_words(value: Any) -> list[str] | None:
    if (words := as_list(value)) is None:
        return None
    if not all(isinstance(word, str | int | float) for word in words):
        raise BadValue(f"{str(words)[:60]} is not a list of words")
    return [as_text(word) or str(word) for word in words]


def as_tags(value: Any) -> list[Any] | None:
    if (tags := as_list(value)) is None:
        return None
    if not all(isinstance(tag, str | int) and not is_empty(tag) for tag in tags):
        raise BadValue(f"{str(tags)[:60]} is not a list of tags")
    return None if all(isinstance(tag, ClassName) and tag.number < 0 for tag in tags) else tags


def as_image(
    value: Any, folder: Path, by_name: Callable[[], Images], may_be_remote: bool
) -> Path | bytes | None:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if is_empty(value):
        return None
    if isinstance(value, bytes | Path):
        return value
    if may_be_remote and "://" in str(value):  # `datasets` points into archives and repositories
        from datasets.utils.file_utils import xopen

        try:
            with xopen(value, "rb") as file:
                return file.read()
        except (OSError, KeyError, ValueError) as error:
            raise BadValue(f"the image `{value[:200]}` can't be read: {error}") from None
    for spelling in (str(value), str(value).replace("\\", "/")):
        path = (folder / spelling).absolute()
        if len(spelling) < 1024 and path.is_file():
            return path
    found = by_name().get(str(value), [])
    if len(found) == 1:
        return found[0].absolute()
    if found:
        paths = listing((path.relative_to(folder) for path in found), 3)
        raise BadValue(f"{paths} could each be the image `{value}`; write its path")
    raise BadValue(f"there is no image `{str(value)[:200]}`; paths start from {folder}")


def images_by_name(folder: Path) -> Images:
    """Those below a table, for one that gives only their names, with the suffix or without."""
    images: Images = {}
    for path in sorted(folder.rglob("*")):
        for name in (path.name, path.stem) if path.suffix.lower() in image_suffixes() else ():
            images.setdefault(name, []).append(path)
    return images


@cache
def image_suffixes() -> set[str]:
    """Those that Pillow opens, less the formats that it can only identify or needs another program for."""
    from PIL import Image

    unread = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN.keys() - unread
    }
