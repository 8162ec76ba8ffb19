"""How a table's lines are cut into cells: its delimiter, and what its quotes mean."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from evenstep.data.fields import plain
from evenstep.data.lines import MAX_ROW_CHARACTERS
from evenstep.data.records import listing
from evenstep.errors import UserError

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
ONE_COLUMN = "\x1f"
"""The delimiter of a table that has none: a character that text doesn't hold."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def quoted_row(first: str, more: Iterator[str], delimiter: str) -> tuple[list[str] | None, int]:
    """The cells of the row that starts with the line `first`, or None if its quotes are broken, and its lines."""
    taken = [first]

    def lines() -> Iterator[str]:
        yield first
        for line in more:
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None, len(taken)
    # csv's strict mode would refuse a space after a closing quote, and its lax mode refuses nothing.
    return cells if _well_quoted(delimiter).fullmatch("".join(taken)) else None, len(taken)


@cache
def _well_quoted(delimiter: str) -> re.Pattern[str]:
    d = re.escape(delimiter)
    cell = rf' *+(?:"(?:[^"]++|"")*+" *|(?!")[^{d}\r\n]*+)'
    return re.compile(rf"{cell}(?:{d}{cell})*+[\r\n]*")


def rough_rows(lines: Iterable[str], delimiter: str, quoting: str) -> list[list[str] | None]:
    """The rows of a sample, with None for one whose quotes are broken."""
    rest = iter(lines)
    return [
        quoted_row(line, rest, delimiter)[0] if quoting == "csv" and '"' in line else line.split(delimiter)
        for line in rest
        if line.strip()
    ]


@dataclass(frozen=True)
class Fit:
    """How well a delimiter explains the first lines of a file."""

    delimiter: str
    width: int
    share: float
    """Of the lines that are in rows of that width."""

    has_names: bool
    """Whether one of the first rows holds a known column name."""

    is_punctuation: bool
    """Whether it is nearly always followed by a space, or is a comma between digits."""


def fits(head: list[str], known: set[str]) -> list[Fit]:
    """The delimiters that cut most lines in two or more, the best first."""
    found = []
    for delimiter in DELIMITERS.values():
        text = "".join(head)
        if delimiter not in text:
            continue
        punctuation = text.count(delimiter + " ") + (
            len(re.findall(r"\d,\d+\s*[;|\t\r\n]", text)) if delimiter == "," else 0
        )
        is_punctuation = delimiter in ",;" and punctuation >= 0.8 * text.count(delimiter)
        readings = []
        for quoting in ("csv", "none"):
            rows = rough_rows(head, delimiter, quoting)
            wide = [row for row in rows if row and len(row) > 1]
            if wide:
                width, count = Counter(map(len, wide)).most_common(1)[0]
                has_names = any(_names_columns(row, known) for row in rows[:20] if row and len(row) > 1)
                share = count / (len(rows) if None not in rows else sum(bool(line.strip()) for line in head))
                readings.append(Fit(delimiter, width, share, has_names, is_punctuation))
        # A delimiter that is only ever inside well-formed quotes is text.
        if len(readings) == 2 or (readings and None in rough_rows(head, delimiter, "csv")):
            found.append(max(readings, key=lambda fit: fit.share))
    return sorted((fit for fit in found if fit.share >= 0.5 or fit.has_names), key=_rank, reverse=True)


def _names_columns(row: list[str], known: set[str]) -> bool:
    return any(plain(cell).strip('"') in known for cell in row)


def _rank(fit: Fit) -> tuple[bool, bool, float, bool]:
    return (
        fit.has_names and fit.share >= 0.5,
        fit.share >= 0.5 and not fit.is_punctuation,
        fit.share,
        fit.delimiter == "\t",
    )


def find_delimiter(file: str, head: list[str], known: set[str]) -> str:
    found = fits(head, known)
    first = next((line for line in head if line.strip()), "")
    if not found or (plain(first).strip('"') in known and not found[0].has_names):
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
        # A file that is quoted but for a slip is refused at the slip, rather than read with its quotes left in.
        return (
            "none"
            if text_faults <= csv_faults and bare >= len(wrapped) and not (text_faults and escaped)
            else "csv"
        )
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
