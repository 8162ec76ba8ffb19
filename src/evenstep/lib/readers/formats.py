"""Which reader a file needs. To add a format, write a `Records` and return it from `open_file`."""

from collections.abc import Sequence
from pathlib import Path

from evenstep.lib.errors import UserError
from evenstep.lib.readers.arrow import open_parquet
from evenstep.lib.readers.columns import Layout, known_names
from evenstep.lib.readers.conll import Conll
from evenstep.lib.readers.dialects import fits
from evenstep.lib.readers.json_files import is_json_line, open_json
from evenstep.lib.readers.plain_text import FASTTEXT_LABEL, AlignedText, FastText, PlainText, WholeText
from evenstep.lib.readers.records import Records
from evenstep.lib.readers.sheets import Sheet
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.tables import DelimitedTable
from evenstep.lib.readers.text_file import Lines, format_suffix, guess_encoding

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".psv")
_CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")


def open_file(path: Path, source: Source, layouts: Sequence[Layout]) -> Records:
    known, suffix = known_names(layouts, source), format_suffix(path)
    if suffix in (".parquet", ".pq"):
        return open_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return Sheet(path, source, known)
    lines = open_lines(path, source)
    try:
        if suffix in (*_JSON, *_TABLES) and lines.first_character() == "`" and "```" in lines.peek(1)[0]:
            raise UserError(f"{path} is wrapped in a Markdown code fence. Delete the lines with ```.")
        match source.reading.data_format or _text_format(lines, suffix, source, layouts):
            case "json":
                return open_json(lines, source)
            case "table":
                return DelimitedTable(lines, source.reading, known)
            case "conll":
                return Conll(lines)
            case "fasttext":
                return FastText(lines)
        if source.needs_labels and all(any(column.is_label for column in layout) for layout in layouts):
            raise UserError(
                f"{path} is plain text, with no labels. Give them in --{source.role}_targets, one on each "
                "line; if the file is a table, set --delimiter."
            )
        return WholeText(lines) if source.keeps_lines else PlainText(lines)
    except Exception:
        lines.close()
        raise


def open_aligned(path: Path, targets: Path, source: Source) -> AlignedText:
    for file in (path, targets):
        if (
            format_suffix(file) in (*_JSON, *_TABLES, ".parquet", ".xlsx")
            and source.reading.data_format != "text"
        ):
            raise UserError(
                f"--{source.role}_targets pairs two plain text files, and {file} doesn't seem to be one. "
                "Use --label_column, or set --data_format text."
            )
    return AlignedText(open_lines(path, source), open_lines(targets, source))


def open_lines(path: Path, source: Source) -> Lines:
    return Lines(path, source.reading.encoding, source.guess_encoding or guess_encoding)


def _text_format(lines: Lines, suffix: str, source: Source, layouts: Sequence[Layout]) -> str:
    if suffix in _JSON:
        return "json"
    if suffix in _CONLL:
        return "conll"
    head = lines.peek()
    filled = [line.strip() for line in head if line.strip()]
    if not filled:
        return "table"
    if (
        filled[0].startswith("{")
        and is_json_line(filled[0])
        or "".join(filled[:2]).replace(" ", "").startswith("[{")
    ):
        return "json"
    columns = [column for layout in layouts for column in layout]
    if suffix not in _TABLES and FASTTEXT_LABEL.search(filled[0]) and any(c.kind == "label" for c in columns):
        return "fasttext"
    if any(column.kind == "words" for column in columns):
        holds_lists = all("[" in line and "]" in line for line in filled[1:3]) and len(filled) > 1
        return "table" if suffix == ".csv" or holds_lists else "conll"
    reading = source.reading
    if suffix in _TABLES or reading.delimiter or reading.header is not None or filled[0].startswith("sep="):
        return "table"
    best = next(iter(fits(head, known_names(layouts, source))), None)
    if best is None:
        return "text"
    # Prose has commas too, and may have the word `text` between two of them.
    signs = (best.names > 1) + (best.fraction >= 0.9) + (not best.is_punctuation)
    if (best.names and best.fraction >= 0.5 and signs >= 2) or source.chosen.keys() - source.hints:
        return "table"
    if not any(column.is_label for column in columns):
        return "text"
    if best.is_punctuation:
        return "table" if source.needs_labels and best.names else "text"
    return "table" if source.needs_labels or best.fraction >= 0.75 else "text"
