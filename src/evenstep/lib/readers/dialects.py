"""How a table's lines are split into cells: its delimiter, and what its quotes mean."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.fields import plain
from evenstep.lib.readers.text_file import MAX_ROW_CHARACTERS

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
ONE_COLUMN = "\x1f"
"""The delimiter of a table that has none: a character that text doesn't hold."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def quoted_row(first: str, more: Iterator[str], delimiter: str) -> list[str] | None:
    """The cells of the row that starts with the line `first`, or None if its quotes are broken."""
    try:
        return next(csv.reader((first,), _strict_dialect(delimiter)))
    except csv.Error:
        pass  # The row goes on in the next line, has a space after a closing quote, or is broken.
    taken = [first]

    def lines() -> Iterator[str]:
        yield first
        for line in more:
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None
    # When it isn't strict, csv accepts any quotes at all.
    return cells if _well_quoted(delimiter).fullmatch("".join(taken)) else None


@cache
def _strict_dialect(delimiter: str) -> Any:
    return csv.reader((), delimiter=delimiter, skipinitialspace=True, strict=True).dialect


@cache
def _well_quoted(delimiter: str) -> re.Pattern[str]:
    d = re.escape(delimiter)
    cell = rf' *+(?:"(?:[^"]++|"")*+" *|(?!")[^{d}\r\n]*+)'
    return re.compile(rf"{cell}(?:{d}{cell})*+[\r\n]*")


def rough_rows(lines: Iterable[str], delimiter: str, quoting: str) -> list[list[str] | None]:
    """The rows of a sample, with None for one whose quotes are broken."""
    rest = iter(lines)
    return [
        quoted_row(line, rest, delimiter) if quoting == "csv" and '"' in line else line.split(delimiter)
        for line in rest
        if line.strip()
    ]


@dataclass(frozen=True)
class Fit:
    """How well a delimiter explains the first lines of a file."""

    delimiter: str
    fraction: float
    """Of the rows that it splits into the usual number of cells."""

    names: int
    """The most known column names in one of the first rows."""

    is_punctuation: bool
    """Whether it is nearly always followed by a space, or is a comma between digits."""


def fits(head: list[str], known: set[str]) -> list[Fit]:
    """The delimiters that split most lines in two or more, the best first."""
    found = filter(None, (_fit(head, delimiter, known) for delimiter in DELIMITERS.values()))
    return sorted((fit for fit in found if fit.fraction >= 0.5 or fit.names), key=_rank, reverse=True)


def _fit(head: list[str], delimiter: str, known: set[str]) -> Fit | None:
    text = "".join(head)
    if delimiter not in text:
        return None
    punctuation = len(re.findall(r", |(?<=\d),\d+\s*[;|\t\r\n]" if delimiter == "," else "; ", text))
    is_punctuation = delimiter in ",;" and punctuation >= 0.8 * text.count(delimiter)
    readings = []
    for quoting in ("csv", "none"):
        rows = rough_rows(head, delimiter, quoting)
        if wide := [row for row in rows if row and len(row) > 1]:
            count = max(Counter(map(len, wide)).values())
            # A broken quote may have swallowed many lines.
            total = sum(bool(line.strip()) for line in head) if None in rows else len(rows)
            top = [{plain(cell).strip('"') for cell in row} for row in rows[:20] if row and len(row) > 1]
            names = max((len(cells & known) for cells in top), default=0)
            readings.append(Fit(delimiter, count / total, names, is_punctuation))
        if quoting == "csv" and None not in rows and not wide:
            return None  # It only occurs inside quotes.
    return max(readings, key=lambda fit: fit.fraction, default=None)


def _rank(fit: Fit) -> tuple[bool, bool, float, bool]:
    is_common = fit.fraction >= 0.5
    return (
        is_common and fit.names > 0,
        is_common and not fit.is_punctuation,
        fit.fraction,
        fit.delimiter == "\t",
    )


def find_delimiter(file: str, head: list[str], known: set[str]) -> str:
    found = fits(head, known)
    first = next((line for line in head if line.strip()), "")
    if not found or (plain(first).strip('"') in known and not found[0].names):
        return ONE_COLUMN
    tied = [fit.delimiter for fit in found if _rank(fit) == _rank(found[0])]
    if len(tied) > 1:
        names = listing(name for name, delimiter in DELIMITERS.items() if delimiter in tied)
        raise UserError(f"{file}, line 1: {names} could each be what separates the cells. Set --delimiter.")
    return found[0].delimiter


def named_delimiter(flag: str) -> str:
    delimiter = DELIMITERS.get(flag.lower(), "\t" if flag == r"\t" else flag)
    if len(delimiter) != 1 or delimiter in '"\r\n ':
        raise UserError(f"--delimiter must be comma, semicolon, tab, pipe or one character, not `{flag}`.")
    return delimiter


def find_quoting(lines: list[str], delimiter: str, width: int, is_whole: bool) -> str | None:
    """Whether quotes wrap cells ("csv") or are text ("none"); None if both readings are as good.

    `lines` start at the first cell that opens with a quote, and `is_whole` says that they end with the file.
    """
    quoted = rough_rows(lines, delimiter, "csv")
    if not is_whole and len(quoted) > 1:
        quoted.pop()
    csv_faults = sum(row is None or len(row) != width for row in quoted)
    rows = [[cell.strip() for cell in line.split(delimiter)] for line in lines if line.strip()]
    text_faults = sum(len(row) != width for row in rows)
    cells = [cell for row in rows for cell in row if '"' in cell]
    wrapped = [cell for cell in cells if re.fullmatch(r'"(?:[^"]|"")*+"', cell)]
    escaped = sum('""' in cell[1:-1] for cell in wrapped)
    # A program that quotes cells would have wrapped these.
    bare = len(cells) - len(wrapped)
    if csv_faults:
        # A quoted file with one slip is refused at the slip, not read with its quotes left in.
        is_quoted = text_faults >= csv_faults or bare < len(wrapped) or (text_faults and escaped)
        return "csv" if is_quoted else "none"
    if text_faults or delimiter in ",;" or escaped:
        return "csv"
    if len(quoted) < len(rows) - (not is_whole):
        # Either a cell holds a line break, or a stray quote has swallowed whole rows.
        return "none" if bare > 2 * (len(rows) - len(quoted)) else None
    if bare:
        return "none" if bare >= len(wrapped) else None
    # Some programs quote every text, and Excel quotes one that holds a comma.
    whole_column = len(rows) > 1 and any(
        all(cell[:1] in '"' for cell in column) and any(column) for column in zip(*rows)
    )
    return "csv" if whole_column or all(re.search(r'[,;]|^"\s|\s"$|^""$', cell) for cell in wrapped) else None
