"""One value of a record, as the kind of value that a task asked for.

Each `as_...` function gives None for an empty value and raises BadValue for one that it can't read.
"""

import ast
import json
import math
import re
import unicodedata
from decimal import Decimal
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

_WHOLE = r"[+-]?(?:0|[1-9][0-9]{0,17})"
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}"
_INTEGER = re.compile(_WHOLE)
_DECIMAL = re.compile(rf"(?:{_WHOLE}(?:[.,][0-9]+)?|[+-]?\.[0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?")
_EITHER = re.compile(rf"{_THOUSANDS},[0-9]{{3}}")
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


class SpelledFraction(float):
    """A number that remembers how it was typed: as classes, 4.10 and 4.1 are two."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpelledWhole(int):
    """1.0 is the class 1, and is called 1.0 only beside a class such as 1.1."""

    text: str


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


def has_decimal_comma(value: Any) -> bool:
    """Whether this value shows that the commas in its column are decimal ones."""
    pattern = r",([0-9]{1,2}|[0-9]{4,})$|^-?0,"
    return isinstance(value, str) and is_number(value) and bool(re.search(pattern, value))


def as_text(value: Any) -> str | None:
    if is_empty(value):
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


def as_label(value: Any, decimal_comma: bool = False, separator: str | None = None) -> Any:
    if type(value) is str:
        label = _label_from_text(value, decimal_comma, separator)
        # The cache must not hand one list to two rows.
        return list(label) if isinstance(label, list) else label
    if isinstance(value, ClassName):
        return None if value.number < 0 else value
    if isinstance(value, list):
        labels = [as_label(item, decimal_comma) for item in value]
        if any(label is None or isinstance(label, list) for label in labels):
            raise BadValue(f"{str(value)[:60]} is not a flat list of labels")
        return labels
    if is_empty(value):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return value
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return _number(str(value))
    raise BadValue(f"{str(value)[:60]} is not a label")


@lru_cache(maxsize=4096)
def _label_from_text(value: str, decimal_comma: bool, separator: str | None) -> Any:
    if (items := _spelled_list(value)) is not None:
        return as_label(items, decimal_comma)
    if (separator and separator in value) or not is_number(value):
        # An accent can be stored in two ways, which would be two classes that look alike.
        return as_text(unicodedata.normalize("NFC", value))
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _EITHER.fullmatch(text) and not decimal_comma:
        raise BadValue(
            f"`{text}` may be {text.replace(',', '.')} or {text.replace(',', '')}; write it as one of those"
        )
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return _number(text.replace(",", "."))


def _number(text: str) -> SpelledFraction | SpelledWhole:
    value = float(text)
    number = SpelledWhole(value) if value.is_integer() else SpelledFraction(value)
    number.text = text
    return number


def _spelled_list(value: Any) -> list[Any] | None:
    """The list that a table's cell spells out in JSON or Python."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return None
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        items = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    # NumPy prints ['a' 'b'], which Python would silently read as ['ab'].
    if isinstance(items, list) and _joins_strings(value):
        raise BadValue(f"the list {value[:60]} has no commas between its items; save it as JSON")
    return items if isinstance(items, list) else None


def _joins_strings(code: str) -> bool:
    marked = re.sub(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", "\0", code)
    return bool(re.search(r"\0\s*\0", marked))


def as_list(value: Any) -> list[Any] | None:
    if is_empty(value):
        return None
    items = value if isinstance(value, list) else _spelled_list(value)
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


def as_image(value: Any, folder: Path, may_be_remote: bool = False) -> Path | bytes | None:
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
    raise BadValue(f"there is no image `{str(value)[:200]}`; paths start from {folder}")


@cache
def image_suffixes() -> set[str]:
    """Those that Pillow opens, less the formats that it can only identify or needs another program for."""
    from PIL import Image

    unread = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN.keys() - unread
    }
