"""The sheets of .xlsx files."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.fields import plain
from evenstep.lib.readers.headers import MAX_TITLE_ROWS, NumberedRow
from evenstep.lib.readers.records import read_by_library
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.tables import HEAD_ROWS, Table, without_padding
from evenstep.lib.readers.values import Formula

logger = logging.getLogger(__name__)


class Sheet(Table):
    unit = "row"

    def __init__(self, path: Path, source: Source, known: set[str]) -> None:
        import openpyxl

        self.name, reading = str(path), source.reading
        with read_by_library(path, "an .xlsx file"):
            self.book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        for sheet in self.book.worksheets:
            # Some programs state a wrong size, which would cut the sheet short.
            sheet.reset_dimensions()
        self.sheet = self._choose_sheet(reading.sheet, known)
        self.unstored = self._find_unstored() if source.strict else {}
        self.done = reading.skip_rows or 0
        self.widest = max(map(len, islice(self._rows(self.sheet, self.done), HEAD_ROWS)), default=0)
        self.find_columns(list(islice(self.cells(), HEAD_ROWS)), known, reading.header)
        self.done = reading.skip_rows or 0

    def _choose_sheet(self, name: str | None, known: set[str]) -> Any:
        sheets = self.book.worksheets
        if name is not None:
            found = [sheet for sheet in sheets if plain(sheet.title) == plain(name)]
        else:
            shown = {s: islice(self._rows(s), MAX_TITLE_ROWS) for s in sheets if s.sheet_state == "visible"}
            tops = {sheet: {plain(cell) for row in rows for cell in row} for sheet, rows in shown.items()}
            filled = [sheet for sheet, cells in tops.items() if cells]
            found = [sheet for sheet in filled if tops[sheet] & known] or filled or sheets[:1]
        if len(found) != 1:
            self.close()
            titles = listing(sheet.title for sheet in sheets)
            raise UserError(f"{self.name} has the sheet(s) {titles}. Pick one with --sheet.")
        if len(sheets) > 1:
            logger.info(f"{self.name}: reading the sheet `{found[0].title}`.")
        return found[0]

    def _rows(self, sheet: Any, after: int = 0) -> Iterator[list[str]]:
        with read_by_library(self.name, "an .xlsx file"):
            for row in sheet.iter_rows(min_row=after + 1):
                values = (None if cell.data_type == "e" else cell.value for cell in row)  # such as #N/A
                # Excel writes a carriage return as _x000D_, and openpyxl leaves that as it is.
                cells = ["" if v is None else str(v).replace("_x000D_", "\r").strip() for v in values]
                yield without_padding(cells)

    def _find_unstored(self) -> dict[int, dict[int, str]]:
        """By row and column, what a spreadsheet shows in cells that hold no value.

        A cell that is merged over several rows stands in each of them. A formula may lack its result.
        openpyxl tells of neither unless it loads the whole sheet.
        """
        from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

        found: dict[int, dict[int, str]] = defaultdict(dict)
        merged: dict[int, list[tuple[int, int]]] = defaultdict(list)
        with read_by_library(self.name, "an .xlsx file"), self.sheet._get_source() as xml:
            for _, part in iterparse(xml):
                tag = part.tag.rpartition("}")[2]
                if tag == "c" and len(part) and part[0].tag.endswith("}f"):
                    if part.get("t") != "str" and not part.findtext("{*}v"):
                        row, column = coordinate_to_tuple(part.attrib["r"])
                        found[row][column - 1] = Formula(f"={part[0].text or ''}")
                elif tag == "mergeCell":
                    column, top, _, bottom = range_boundaries(part.attrib["ref"])
                    merged[top] += [(column - 1, bottom)] if bottom > top else []
                elif tag == "row":
                    part.clear()
        is_open: dict[int, tuple[int, str]] = {}  # by column: the last row of a merged cell, and its value
        for row, cells in enumerate(self._rows(self.sheet) if any(merged.values()) else (), 1):
            found[row] |= {
                column: value for column, (bottom, value) in is_open.items() if row <= bottom and cells
            }
            is_open |= {
                column: (bottom, "".join(cells[column : column + 1])) for column, bottom in merged[row]
            }
        return found

    def cells(self) -> Iterator[NumberedRow]:
        for cells in self._rows(self.sheet, self.done):
            self.done += 1
            for column, value in self.unstored.get(self.done, {}).items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = cells[column] or value
            yield self.done, cells and cells + [""] * (self.widest - len(cells))

    def close(self) -> None:
        self.book.close()
