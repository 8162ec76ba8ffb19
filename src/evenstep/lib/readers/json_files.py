"""JSON Lines, read a line at a time, and JSON documents, read whole."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.files import choose_split, split_of
from evenstep.lib.readers.records import LineRecords, ListedRecords, Records
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.text_file import MAX_ROW_CHARACTERS, Lines, RowTooLong, too_long

MAX_NESTING = 100
MAX_DOCUMENT_CHARACTERS = 500_000_000

_WRAPPERS = {"data", "rows", "records", "items", "examples", "results"}
# Not strict, so that a raw tab in a string is text.
_DECODER = json.JSONDecoder(strict=False)


def open_json(lines: Lines, source: Source) -> Records:
    if lines.first_character() != "[":
        with suppress(RowTooLong):  # it may be a whole document on one line
            head = [line for line in lines.peek() if line.strip()]
            if not head or (len(head) > 1 and is_json_line(head[0])):
                return JsonLines(lines)
    with closing(lines):
        return ListedRecords(lines.name, _document_rows(lines, source), is_table=True)


def is_json_line(line: str) -> bool:
    try:
        return isinstance(_DECODER.decode(line), dict | str)
    except (ValueError, RecursionError):
        return False


class JsonLines(LineRecords):
    is_table = True

    def __init__(self, lines: Lines) -> None:
        self.name, self.lines = lines.name, lines

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line in self.lines:
            if not line.strip():
                continue
            number = self.lines.number
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(self.name, number, error) from None
            if not isinstance(value, dict) or line.count("[") + line.count("{") > MAX_NESTING:
                value = _checked(value, f"{self.name}, line {number}")
            yield number, value


def _document_rows(lines: Lines, source: Source) -> list[dict[str, Any]]:
    text = lines.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(
            f"{lines.name}: a JSON document may have at most {MAX_DOCUMENT_CHARACTERS:,} characters. "
            "Save it as JSON Lines, which has no such limit."
        )
    values, end, long_at = [], 0, None
    # Tools such as jq write one indented object after another.
    while (start := _after_spaces(text, end)) < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", None) or text.count("\n", 0, start) + 1
            raise _invalid(lines.name, line, error) from None
        values.append(value)
        long_at = start if long_at is None and end - start > MAX_ROW_CHARACTERS else long_at
    rows = _unwrapped(values[0], lines.name, source) if len(values) == 1 else values
    if long_at is not None and rows and rows[0] is values[0]:
        raise too_long(lines.name, text.count("\n", 0, long_at) + 1)
    return [_checked(row, f"{lines.name}, row {number}") for number, row in enumerate(rows, 1)]


def _after_spaces(text: str, index: int) -> int:
    while index < len(text) and text[index].isspace():
        index += 1
    return index


def _unwrapped(document: Any, file: str, source: Source) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    tables = [key for key, value in document.items() if _are_objects(value)]
    if any(document[key][0].keys() & {"role", "from"} for key in tables):  # one conversation, and its tools
        return [document]
    if tables and all(map(split_of, tables)):
        return document[choose_split(tables, source, file)]
    if len(tables) > 1 and not _WRAPPERS.intersection(tables):
        raise UserError(
            f"{file}: {listing(tables)} could each hold the rows. Save the one you mean by itself."
        )
    has_text = any(isinstance(value, str) for value in document.values())
    wrappers = [key for key in tables if key in _WRAPPERS or not has_text]
    if len(wrappers) == 1 or len(_WRAPPERS.intersection(wrappers)) == 1:
        return document[max(wrappers, key=_WRAPPERS.__contains__)]
    columns = list(document.values())
    # pandas' default: {"text": {"0": ..., "1": ...}, "label": {...}}
    if columns and all(isinstance(column, dict) and all(map(str.isdecimal, column)) for column in columns):
        return [{name: column.get(index) for name, column in document.items()} for index in columns[0]]
    return [document]


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _checked(row: Any, where: str) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, dict):
        raise UserError(f'{where}: a row must be a JSON object, such as {{"text": "..."}}.')
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return row
    raise _too_deep(where)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: JSON may be nested at most {MAX_NESTING} levels deep.")


def _invalid(file: str, line: int, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return _too_deep(f"{file}, line {line}")
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return UserError(f"{file}, line {line}: not valid JSON ({cause}). If it isn't JSON, set --data_format.")
