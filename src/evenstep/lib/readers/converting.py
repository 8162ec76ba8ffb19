"""The rows of one file: its records, with the task's columns picked out and converted."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers import values
from evenstep.lib.readers.columns import Choice, Column
from evenstep.lib.readers.fields import dig
from evenstep.lib.readers.messages import as_messages, as_tools, without_nulls
from evenstep.lib.readers.number_formats import EITHER, read_number
from evenstep.lib.readers.records import Records
from evenstep.lib.readers.source import Row, Source, locate_row
from evenstep.lib.readers.spans import split_words

Converter = Callable[[Any], Any]

_SUMMARY = re.compile(
    r"((grand|overall|sub)[ -]?)?(totals?|sum|average|avg\.?|mean|median|count|min|max|overall|summe"
    r"|gesamt\w*|mittelwert|durchschnitt|moyenne|somme|promedio|suma|totale|итого|合计|总计|平均|合計)"
    r"( (of )?(rows|reviews|labels?|ratings?|scores?|prices?|général))? ?:?",
    re.IGNORECASE,
)


def rows_of(
    records: Records, choice: Choice, source: Source, read_label: Callable[[Column], Converter]
) -> Iterator[tuple[int, Row | None]]:
    """Each row with its line. A row with an empty text is None, and so is a training row with no label."""
    getters = [(column, _getter(column, choice, records, read_label)) for column in choice]
    per_word = [column.key for column in choice if column.kind in ("words", "tags")]
    keeps_unlabelled = (source.role == "eval" or not source.needs_labels) and source.keeps_unlabelled
    label_key = next((column.key for column in choice if column.kind == "label"), None)
    last: Row = {}
    for line, record in records:
        row: Row = {}
        for column, get in getters:
            try:
                value = get(record)
            except values.BadValue as error:
                names = listing(field.name for field in choice[column])
                raise UserError(f"{records.name}, {records.unit} {line}, column {names}: {error}.") from None
            if value is None and not column.optional:
                if column.is_label and keeps_unlabelled:
                    continue
                yield line, None
                break
            if value is not None or not column.sparse:
                row[column.key] = "" if value is None and column.kind == "text" else value
        else:
            if per_word and len(set(lengths := [len(row[key]) for key in per_word if row.get(key)])) > 1:
                raise UserError(
                    f"{records.name}, {records.unit} {line}: {lengths[0]} words but {lengths[-1]} tags. "
                    "Each word needs one tag."
                )
            row["_file"], row["_line"] = records.name, line
            last = row.copy() if label_key and row.get(label_key, "") != "" else last
            yield line, row
    if records.columns and records.is_table and source.strict:
        _refuse_summary(last)


def _refuse_summary(last: Row) -> None:
    """A table's last row, if it has a word such as `Total` and otherwise only numbers."""
    cells = (value if isinstance(value, list) else [value] for key, value in last.items() if key[0] != "_")
    texts = [str(part) for parts in cells for part in parts if part not in ("", None)]
    words = [text for text in texts if read_number(text, EITHER) is None and not values.is_number(text)]
    if len(words) == 1 < len(texts) and _SUMMARY.fullmatch(words[0]):
        raise UserError(
            f"{locate_row(last)}: this last row, {listing(texts)}, seems to be a summary of the others. "
            "Delete it or, if it is a row like them, move it up."
        )


def _getter(
    column: Column,
    choice: Choice,
    records: Records,
    read_label: Callable[[Column], Converter],
) -> Converter:
    """A function from a record to the column's value."""
    fields = choice[column]
    if column.kind in ("words", "tags") and (running := _running_text(column.kind, choice)):
        return running
    convert = read_label(column) if column.kind == "label" else _converter(column, records)
    is_table = records.columns is not None
    picks = [itemgetter(field.path[0]) if is_table else partial(dig, path=field.path) for field in fields]
    if len(fields) > 1:
        names = tuple(field.name for field in fields)
        return lambda record: convert(values.NamedValues([_computed(pick(record)) for pick in picks], names))
    return lambda record: convert(_computed(picks[0](record)))


def _computed(value: Any) -> Any:
    if isinstance(value, values.Formula):
        raise values.BadValue(
            "the file has a formula here, but not its result. Open it in a spreadsheet program and save it"
        )
    return value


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
        return split_words(sentence, found)[kind == "tags"]

    return get


def _converter(column: Column, records: Records) -> Converter:
    convert: Converter
    match column.kind:
        case "image":
            folder = Path(records.name).parent
            remote = records.is_arrow and not Path(records.name).is_file()  # only a whole data set's
            by_name = cache(partial(values.images_by_name, folder))
            return partial(values.as_image, folder=folder, by_name=by_name, may_be_remote=remote)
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
