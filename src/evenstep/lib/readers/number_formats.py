"""Numbers as people write them: with a decimal point or comma, groups of thousands, and a unit."""

import math
import re
import unicodedata
from collections.abc import Collection

import regex

POINT, COMMA, EITHER = ".", ",", ".,"
"""The decimal marks of a column."""

_UNIT = regex.compile(r"[A-Z]{0,2}\p{Sc}|%$|^[A-Z]{3} |(?<=\d )\p{L}+$")


def _pattern(marks: str, between_groups: str) -> re.Pattern[str]:
    whole = rf"0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}(?:[{between_groups}][0-9]{{3}}){{1,5}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{marks}][0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{{1,3}})?")


_PATTERNS = {POINT: _pattern(POINT, ",' "), COMMA: _pattern(COMMA, ".' "), EITHER: _pattern(EITHER, "' ")}


def split_unit(text: str) -> tuple[str, str]:
    """`$5` and `5 kg` as the number and the unit."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    unit = _UNIT.search(text)
    return (text.replace(unit[0], "", 1).strip(), unit[0].strip()) if unit else (text, "")


def read_number(text: str, marks: str = POINT) -> int | float | None:
    """A whole number is an int, however it is written. None for any other text."""
    if not _PATTERNS[marks].fullmatch(text):
        text = split_unit(text)[0]
        if not _PATTERNS[marks].fullmatch(text):
            return None
    digits = re.sub(rf"[^-+0-9eE{marks}]", "", text).replace(",", ".")
    if digits.lstrip("+-").isdigit():
        return int(digits)
    value = float(digits)
    return int(value) if value.is_integer() else value if math.isfinite(value) else None


def likeliest_marks(texts: Collection[str]) -> str:
    """Those with which the most of a column's cells are numbers."""
    if not any("," in text or text.count(".") > 1 for text in texts):
        return POINT
    return max(_PATTERNS, key=lambda marks: sum(read_number(text, marks) is not None for text in texts))
