"""The rows of one file: its records, with the task's columns picked out and converted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.readers import values
from evenstep.readers.columns import Choice, Column, Layout, choose_columns
from evenstep.readers.fields import Field, dig, find_fields, plain
from evenstep.readers.messages import as_messages, as_tools, without_nulls
from evenstep.readers.records import Records
from evenstep.readers.source import Row, Source
from evenstep.readers.spans import cut

logger = logging.getLogger(__name__)


def rows_of(
    records: Records, sample: list[Any], source: Source, layouts: Sequence[Layout]
) -> Iterator[tuple[int, Row | None]]:
    """Each row with its line. A row that has an empty text or label is None."""
    fields = find_fields(sample, records.columns)
    choice = choose_columns(records.name, fields, sample, layouts, source)
    names = {column: listing(field.name for field in found) for column, found in choice.items()}
    shown = (column for column, found in choice.items() if found[0].values or not column.sparse)
    chosen = ", ".join(f"{column.key} from {names[column]}" for column in shown)
    logger.info(f"{records.name}: {chosen}")
    getters = [(column, _getter(column, choice, records, source)) for column in choice]
    per_word = [column.key for column in choice if column.kind in ("words", "tags")]
    # Any field of a chat row might be meant for the model to see.
    is_chat = any(column.kind == "messages" for layout in layouts for column in layout)
    used = {plain(f.name if records.columns else str(f.path[0])) for found in choice.values() for f in found}
    unused: Counter[str] = Counter()
    for line, record in records:
        if is_chat:
            unused.update(_unused_in(record, records.columns, used))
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
            if value is not None or not column.sparse:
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
    if unused:
        counts = ", ".join(f"{listing([name])} in {count:,} row(s)" for name, count in unused.most_common(10))
        logger.warning(f"{records.name}: not used, so the model won't see them: {counts}.")


def _unused_in(record: Any, columns: list[str] | None, used: set[str]) -> Iterator[str]:
    for name, value in zip(columns, record) if columns else record.items():
        if plain(name) not in used and not values.is_empty(value) and value not in ([], {}):
            yield name


def _getter(column: Column, choice: Choice, records: Records, source: Source) -> Callable[[Any], Any]:
    """A function from a record to the column's value."""
    fields = choice[column]
    if column.kind in ("words", "tags") and (running := _running_text(column.kind, choice)):
        return running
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


def _running_text(kind: str, choice: Choice) -> Callable[[Any], Any] | None:
    """The getter of words or tags, if the file has a text and spans in their place."""
    text, spans = ([f[0] for column, f in choice.items() if column.kind == one] for one in ("words", "tags"))
    if not (text and text[0].values and values.is_prose(text[0].values[0])):
        return None

    def get(record: Any) -> list[str] | None:
        sentence = values.as_text(dig(record, text[0].path))
        found = dig(record, spans[0].path) if spans else []
        if sentence is None or (kind == "tags" and values.is_empty(found)):
            return None
        return cut(sentence, found)[kind == "tags"]

    return get


def _converter(column: Column, fields: list[Field], records: Records, source: Source) -> Callable[[Any], Any]:
    convert: Callable[[Any], Any]
    match column.kind:
        case "label":
            comma = any(values.has_decimal_comma(value) for field in fields for value in field.values)
            convert = partial(values.as_label, decimal_comma=comma, separator=source.label_separator)
            ignored = source.ignore_labels
            return (lambda v: None if str(label := convert(v)) in ignored else label) if ignored else convert
        case "image":
            remote = records.is_arrow and not Path(records.name).is_file()  # only a whole data set's
            return partial(values.as_image, folder=Path(records.name).parent, may_be_remote=remote)
        case "words":
            return values.as_words
        case "tags":
            return values.as_tags
        case "messages" | "tools":
            convert = as_messages if column.kind == "messages" else as_tools
            return (lambda value: convert(without_nulls(value))) if records.is_arrow else convert
        case "raw":
            return lambda value: None if values.is_empty(value) else value
    return values.as_text
