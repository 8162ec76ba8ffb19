"""The evaluation rows as their file has them, so that predictions can be handed back row for row."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from evenstep.data.cache import collecting_messages
from evenstep.readers import Layout, Original, Row, Source, read_originals


@dataclass(frozen=True)
class Originals:
    records: Sequence[Original]
    """In the file's order. For --eval_data, also those that were left out."""

    indices: Sequence[int]
    """Each row's place among them."""


def find_originals(
    source: Source, layouts: Sequence[Layout], rows: Sequence[Row], has_gaps: bool
) -> Originals | None:
    """None where a row isn't one record of the file, as when a task joins or splits records."""
    places: list[tuple] = [(row.get("_file"), row.get("_line")) for row in rows]
    missing, whole, records = set(places), source.role == "eval", []
    if not layouts or (None, None) in missing or len(missing) < len(places):
        return None
    with collecting_messages(), closing(read_originals(source, layouts)) as originals:  # they were shown
        for record in originals:
            if record.cells is None and not (whole and has_gaps):
                return None  # there is nothing to add to the rows
            if whole or (record.file, record.line) in missing:
                records.append(record)
                missing.discard((record.file, record.line))
            if not (whole or missing):
                break
    numbers = {(record.file, record.line): index for index, record in enumerate(records)}
    return None if missing else Originals(records, [numbers[place] for place in places])
