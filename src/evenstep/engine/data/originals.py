"""The evaluation rows as their file has them, so that predictions can be handed back row for row."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from evenstep.engine.data.cache import Entry, cached, collecting_messages
from evenstep.lib.readers import Layout, Original, Row, Source, read_originals
from evenstep.lib.storage import digest


@dataclass(frozen=True)
class Originals:
    records: Sequence[Original]
    """In the file's order. For --eval_data, also those that were left out."""

    indices: Sequence[int]
    """Each row's place among them."""


def find_originals(
    source: Source,
    layouts: Sequence[Layout],
    rows: Sequence[Row],
    key: str | None,
    has_gaps: bool,
    whole: bool,
) -> Originals | None:
    """None where a row isn't one record of the file, as when a task joins or splits records.

    `key` is that of the rows in the cache, and `whole` whether they stand for all of the source.
    """

    def make(summary: dict[str, Any]) -> Iterator[Entry]:
        places: list[tuple] = [(row.get("_file"), row.get("_line")) for row in rows]
        missing = set(places)
        if not layouts or (None, None) in missing or len(missing) < len(places):
            return
        numbers: dict[tuple, int] = {}
        with collecting_messages(), closing(read_originals(source, layouts)) as records:  # they were shown
            for record in records:
                if record.cells is None and not (whole and has_gaps):
                    return  # there is nothing to add to the rows
                if whole or (record.file, record.line) in missing:
                    numbers[record.file, record.line] = len(numbers)
                    missing.discard((record.file, record.line))
                    yield record, ()
                if not (whole or missing):
                    break
        if not missing:
            summary["indices"] = [numbers[place] for place in places]

    stored = cached(key and digest("originals", key), make)
    return Originals(stored, stored.summary["indices"]) if "indices" in stored.summary else None
