"""Tables: delimited text files and .xlsx sheets."""

import logging
import re
import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from evenstep.config import Reading
from evenstep.data.dialects import find_delimiter, find_quoting, named_delimiter, quoted_row, rough_rows
from evenstep.data.fields import plain
from evenstep.data.headers import NumberedRow, find_header, usual_width
from evenstep.data.lines import MAX_ROW_CHARACTERS, Lines, too_long
from evenstep.data.records import Records, listing
from evenstep.errors import UserError

logger = logging.getLogger(__name__)

HEAD_ROWS = 1000
QUOTING_LINES = 20_000


class Table(Records):
    """What both kinds of table share: a header, titles above it, and rows of one width."""

    @abstractmethod
    def cells(self) -> Iterator[NumberedRow]:
        """Every row from the position on, its cells stripped."""

    def find_columns(self, head: list[NumberedRow], known: set[str], has_header: bool | None) -> None:
        head = [row for row in head if any(row[1])]
        found = find_header(self.name, head, known, has_header)
        self.header_line, self.header = found or (0, [])
        if found and found != head[0]:
            logger.info(
                f"{self.name}: the header is on {self.unit} {self.header_line}; what is above is left out."
            )
        below = [row for row in head if row[0] > self.header_line]
        named = self.header or next((cells for _, cells in below if len(cells) == usual_width(below)), [])
        # Spreadsheets pad rows with empty cells, which are no columns.
        self.most_cells = max(len(named), usual_width(below) if len(below) > 1 else 0)
        self.width = len(named)
        while self.width and not self.header[self.width - 1 : self.width] > [""]:
            if any(any(cells[self.width - 1 : self.width]) for _, cells in below if len(cells) == len(named)):
                break
            self.width -= 1
        self.columns = self.header[: self.width] or [str(index) for index in range(self.width)]

    def __iter__(self) -> Iterator[NumberedRow]:
        for row in self.cells():
            line, cells = row
            if line <= self.header_line or not any(cells) or cells == self.header:
                continue
            if len(cells) != self.width and (
                not self.width < len(cells) <= self.most_cells or any(cells[self.width :])
            ):
                raise UserError(
                    f"{self.name}, {self.unit} {line}: {len(cells)} cell(s), {listing(cells, most=6)}, where the "
                    f"table has {self.width} column(s). Put quotes around a cell that holds the delimiter or a "
                    "line break, or set --delimiter, --quoting or --skip_rows."
                )
            yield row


class DelimitedTable(Table):
    def __init__(self, lines: Lines, reading: Reading, known: set[str]) -> None:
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
                cells, _ = quoted_row(line, self._limited(lines, number), self.delimiter)
                if cells is None:
                    raise UserError(
                        f"{self.name}, line {number}: a quote opens a cell but doesn't close it. Write a quote "
                        'inside a quoted cell as "", or set --quoting none if quotes are only text.'
                    )
            else:
                cells = line.split(self.delimiter)
            yield number, [cell.strip() for cell in cells]

    def _settle_quoting(self, line: str) -> str:
        """Both readings agree until a cell opens with a quote, so that is where the choice is made."""
        most = 4_000_000
        ahead = self.lines.peek(QUOTING_LINES, most)
        is_whole = len(ahead) < QUOTING_LINES and sum(map(len, ahead)) < most
        quoting = find_quoting([line, *ahead], self.delimiter, self.usual_width, is_whole)
        if quoting is None:
            raise UserError(
                f"{self.name}, line {self.lines.number}: can't tell whether the quotes wrap cells or belong to "
                "the text. Set --quoting csv or --quoting none."
            )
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


class Sheet(Table):
    unit = "row"

    def __init__(self, path: Path, reading: Reading, known: set[str]) -> None:
        import openpyxl

        self.name, self.done = str(path), reading.skip_rows or 0
        try:
            self.book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} can't be read as an .xlsx file: {error}") from None
        self.sheet = self._choose_sheet(reading.sheet)
        # Some programs state a wrong size, which would cut the sheet short.
        self.sheet.reset_dimensions()
        self.padded_width = 0
        start = self.done
        head = list(islice(self.cells(), HEAD_ROWS))
        self.done = start
        self.padded_width = max((len(cells) for _, cells in head), default=0)
        self.find_columns([(number, self._padded(cells)) for number, cells in head], known, reading.header)

    def _choose_sheet(self, name: str | None) -> Any:
        sheets = self.book.worksheets
        if name is not None:
            found = [sheet for sheet in sheets if plain(sheet.title) == plain(name)]
        else:
            shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
            found = [sheet for sheet in shown if any(map(any, islice(sheet.values, HEAD_ROWS)))] or sheets[:1]
        if len(found) != 1:
            self.close()
            raise UserError(
                f"{self.name} has the sheets {listing(s.title for s in sheets)}. Pick one with --sheet."
            )
        return found[0]

    def cells(self) -> Iterator[NumberedRow]:
        for values in self.sheet.iter_rows(min_row=self.done + 1, values_only=True):
            self.done += 1
            cells = ["" if value is None else str(value).replace("_x000D_", "\r").strip() for value in values]
            while cells and not cells[-1]:
                cells.pop()
            yield self.done, self._padded(cells)

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (self.padded_width - len(cells))

    def position(self) -> int:
        return self.done

    def seek(self, position: int) -> None:
        self.done = position

    def close(self) -> None:
        self.book.close()
