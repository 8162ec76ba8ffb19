"""What the reader of each file format gives: records, which are rows before their columns are chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.readers.source import ItemNumber
from evenstep.lib.readers.text_file import Lines

SAMPLE_ROWS = 200


@contextmanager
def read_by_library(file: object, kind: str) -> Iterator[None]:
    """Damage comes out of a library as an error of any type."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().rstrip(".") or type(error).__name__
        raise UserError(f"{file} can't be read as {kind}: {cause}. Save or copy it again.") from None


class Records(ABC):
    name: str
    """The file, as messages show it."""

    done = 0
    unit = "line"
    """What the number of a record counts."""

    columns: list[str] | None = None
    """Set where a record is a list of cells; otherwise it is a dict."""

    is_table = False
    """Whether a record is fit for a row of a spreadsheet."""

    is_arrow = False

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each record from the position on, with its line. Never reads ahead of what it has given."""

    def position(self) -> Any:
        """A JSON value for `seek`. Unless a format can do better, it is the count of records given."""
        return self.done

    def seek(self, position: Any) -> None:
        self.done = position

    def close(self) -> None:  # noqa: B027 (some formats hold nothing open)
        pass

    def sample(self) -> list[Any]:
        start = self.position()
        records = [record for _, record in islice(self, SAMPLE_ROWS)]
        self.seek(start)
        return records


class LineRecords(Records):
    """Records of a text file, whose position is that of its lines."""

    lines: Lines

    def position(self) -> Any:
        return self.lines.position()

    def seek(self, position: Any) -> None:
        self.lines.seek(position)

    def close(self) -> None:
        self.lines.close()


class ListedRecords(Records):
    """Records that are all in memory."""

    unit = "row"

    def __init__(self, name: str, records: list[Any], *, is_table: bool = False) -> None:
        self.name, self.records, self.is_table = name, records, is_table

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self.done < len(self.records):
            self.done += 1
            yield ItemNumber(self.done) if len(self.records) > 1 else self.done, self.records[self.done - 1]
