"""Tables, and those that are text files with a delimiter."""

import logging
import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any

from evenstep.config import ReadingFlags
from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.dialects import (
    find_delimiter,
    find_quoting,
    named_delimiter,
    quoted_row,
    rough_rows,
)
from evenstep.lib.readers.headers import NumberedRow, find_header, usual_width
from evenstep.lib.readers.records import Records
from evenstep.lib.readers.text_file import MAX_ROW_CHARACTERS, Lines, too_long

logger = logging.getLogger(__name__)

HEAD_ROWS = 1000
QUOTING_LINES = 20_000


class Table(Records):
    """What text tables and sheets share: a header, titles above it, and rows of one width."""

    is_table = True

    @abstractmethod
    def cells(self) -> Iterator[NumberedRow]:
        """Every row from the position on, its cells stripped. A blank line has none."""

    def find_columns(self, head: list[NumberedRow], known: set[str], has_header: bool | None) -> None:
        head = [row for row in head if any(row[1])]
        found = find_header(self.name, head, known, has_header)
        self.header_line, self.header = found or (0, [])
        if found and found != head[0]:
            logger.info(f"{self.name}: the header is on {self.unit} {self.header_line}, below a title.")
        below = [row for row in head if row[0] > self.header_line]
        usual = usual_width(below)
        stated = len(self.header) or usual
        # Spreadsheets pad rows with empty cells, which are no columns.
        whole = [self.header, *(cells for _, cells in below if len(cells) == stated)]
        self.width = max(len(without_padding(cells)) for cells in whole)
        self.padded_width = max(stated, usual if len(below) > 1 else 0)
        self.columns = self.header[: self.width] or [str(index) for index in range(self.width)]

    def __iter__(self) -> Iterator[NumberedRow]:
        for row in self.cells():
            line, cells = row
            is_row = any(cells) or len(cells) == self.width == 1  # `""` is how a lone empty cell is written
            if line <= self.header_line or not is_row or cells == self.header:
                continue
            if len(cells) != self.width:
                self._check_padding(line, cells)
            yield row

    def _check_padding(self, line: int, cells: list[str]) -> None:
        if not self.width < len(cells) <= self.padded_width or any(cells[self.width :]):
            raise UserError(
                f"{self.name}, {self.unit} {line}: {len(cells)} cell(s), {listing(cells, most=6)}, where "
                f"the table has {self.width} column(s). Put quotes around a cell that holds the delimiter "
                "or a line break, or set --delimiter, --quoting or --skip_rows."
            )


def without_padding(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


class DelimitedTable(Table):
    def __init__(self, lines: Lines, reading: ReadingFlags, known: set[str]) -> None:
        self.name, self.lines = lines.name, lines
        self.quoting: str | None = reading.quoting
        for _ in islice(lines, reading.skip_rows or 0):
            pass
        stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', "".join(lines.peek(1)), re.IGNORECASE)
        if stated:
            next(iter(lines))
        head = lines.peek(HEAD_ROWS)
        if reading.delimiter:
            self.delimiter = named_delimiter(reading.delimiter)
        else:
            self.delimiter = stated[1] if stated else find_delimiter(self.name, head, known)
        self.opens_with_quote = re.compile(rf'(?:^|{re.escape(self.delimiter)}) *"').search
        readings = [rough_rows(head, self.delimiter, quoting) for quoting in ("csv", "none")]
        self.usual_width = usual_width([(0, row) for rows in readings for row in rows if row])
        start = self.lines.position()
        rows = list(islice(self.cells(until=lines.number + len(head)), HEAD_ROWS))
        self.lines.seek(start)
        self.find_columns(rows, known, reading.header)

    def cells(self, until: float = float("inf")) -> Iterator[NumberedRow]:
        lines = iter(self.lines)
        for line in lines:
            number = self.lines.number
            if number > until:
                return
            is_quoted = '"' in line and self.quoting != "none" and self.opens_with_quote(line)
            if is_quoted and self.quoting is None:
                self.quoting = self._settle_quoting(line)
            if is_quoted and self.quoting == "csv":
                cells = quoted_row(line, self._limited(lines, number), self.delimiter)
                if cells is None:
                    raise UserError(
                        f"{self.name}, line {number}: a quoted cell doesn't end with its quote. Write a "
                        'quote inside a quoted cell as "", or set --quoting none if quotes are only text.'
                    )
            else:
                cells = line.split(self.delimiter) if line.strip() else []
            yield number, [cell.strip() for cell in cells]

    def _settle_quoting(self, line: str) -> str:
        """Both readings agree until a cell opens with a quote, so that is where the choice is made."""
        most = 4_000_000
        ahead = self.lines.peek(QUOTING_LINES, most)
        is_whole = len(ahead) < QUOTING_LINES and sum(map(len, ahead)) < most
        quoting = find_quoting([line, *ahead], self.delimiter, self.usual_width, is_whole)
        if quoting is None:
            raise UserError(
                f"{self.name}, line {self.lines.number}: can't tell whether the quotes wrap cells or are "
                "part of the text. Set --quoting csv or --quoting none."
            )
        if quoting == "none":
            logger.info(f"{self.name}: quotes are read as part of the text; --quoting overrides that.")
        return quoting

    def _limited(self, lines: Iterator[str], start: int) -> Iterator[str]:
        size = 0
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_long(self.name, start)
            yield line

    def position(self) -> list[Any]:
        return [self.lines.position(), self.quoting]

    def seek(self, position: list[Any]) -> None:
        self.lines.seek(position[0])
        self.quoting = position[1]

    def close(self) -> None:
        self.lines.close()
