"""The rows of one file: its records, with the task's columns picked out and converted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.readers import values
from evenstep.readers.columns import Column, Layout, choose_columns
from evenstep.readers.fields import Field, dig, find_fields
from evenstep.readers.records import Records
from evenstep.readers.source import Row, Source

logger = logging.getLogger(__name__)


def rows_of(
    records: Records, sample: list[Any], source: Source, layouts: Sequence[Layout]
) -> Iterator[tuple[int, Row | None]]:
    """Each row with its line. A row that has an empty text or label is None."""
    choice = choose_columns(records.name, find_fields(sample, records.columns), sample, layouts, source)
    names = {column: listing(field.name for field in fields) for column, fields in choice.items()}
    chosen = ", ".join(f"{column.key} from {name}" for column, name in names.items())
    logger.info(f"{records.name}: {chosen}")
    getters = [(column, _getter(column, fields, records, source)) for column, fields in choice.items()]
    per_word = [column.key for column in choice if column.kind in ("words", "tags")]
    for line, record in records:
        row: Row = {}
        for column, get in getters:
            try:
                value = get(record)
            except values.BadValue as error:
                where = f"{records.name}, {records.unit} {line}, column {names[column]}"
                raise UserError(f"{where}: {error}.") from None
            if value is None and not column.optional:
                yield line, None
                break
            row[column.key] = "" if value is None and column.kind == "text" else value
        else:
            lengths = [len(row[key]) for key in per_word if row[key]]
            if len(set(lengths)) > 1:
                raise UserError(
                    f"{records.name}, {records.unit} {line}: {lengths[0]} words but {lengths[-1]} tags. "
                    "Each word needs one tag."
                )
            row["_file"], row["_line"] = records.name, line
            yield line, row


def _getter(column: Column, fields: list[Field], records: Records, source: Source) -> Callable[[Any], Any]:
    """A function from a record to the column's value."""
    convert = _converter(column, fields, records, source)
    if len(fields) > 1:
        names = tuple(field.name for field in fields)

        def several(record: Any) -> values.NamedValues | None:
            found = [convert(dig(record, field.path)) for field in fields]
            return None if None in found else values.NamedValues(found, names)

        return several
    path = fields[0].path
    pick = itemgetter(path[0]) if records.columns is not None else partial(dig, path=path)
    return lambda record: convert(pick(record))


def _converter(column: Column, fields: list[Field], records: Records, source: Source) -> Callable[[Any], Any]:
    match column.kind:
        case "label":
            decimal_comma = any(values.has_decimal_comma(value) for field in fields for value in field.values)
            return lambda value: values.as_label(value, decimal_comma, source.label_separator)
        case "image":
            return partial(values.as_image, folder=Path(records.name).parent)
        case "words":
            return values.as_words
        case "tags":
            return values.as_tags
        case "messages":
            return values.as_messages
        case "raw":
            return lambda value: None if values.is_empty(value) else value
    return values.as_text
