"""From a path or a Hub name to rows. Start here to see how a file is read."""

import hashlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.arrow import load_dataset, open_dataset
from evenstep.lib.readers.columns import Choice, Column, Layout, choose_columns
from evenstep.lib.readers.converting import Converter, rows_of
from evenstep.lib.readers.fields import Field, find_fields
from evenstep.lib.readers.files import (
    data_files,
    find_files,
    is_hub_name,
    is_saved_dataset,
    local_path,
    split_folder,
    without_evaluation,
)
from evenstep.lib.readers.formats import open_aligned, open_file
from evenstep.lib.readers.images import files_under, image_table, is_image, open_image_folder
from evenstep.lib.readers.label_cells import LabelColumn, as_label_cell
from evenstep.lib.readers.label_columns import Tally, decide_column
from evenstep.lib.readers.plain_text import AlignedText
from evenstep.lib.readers.records import Records
from evenstep.lib.readers.source import Row, Source
from evenstep.lib.readers.unused import check_unused

logger = logging.getLogger(__name__)

LINES_NAMED = 10
CELLS_REMEMBERED = 10_000


class Reader:
    """The rows of a source, one file after another, read as they are asked for."""

    def __init__(self, source: Source, layouts: Sequence[Layout], position: dict[str, Any] | None) -> None:
        self._source, self._layouts = source, layouts
        self._files = _openers(source, layouts)
        start = position or {"file": 0, "within": None, "rows": 0, "skipped": 0}
        self._file, self._within, self._count = start["file"], start["within"], start["rows"]
        self.skipped: int = start["skipped"]
        """The rows left out so far, for an empty text or label."""
        if start.get("columns"):
            self.columns = start["columns"]
        self._records: Records | None = None
        self._rows = self._read()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        return next(self._rows)

    def position(self) -> dict[str, Any]:
        """A JSON value from which `read_rows` continues with the next row."""
        within = self._records.position() if self._records else self._within
        counts = {"rows": self._count, "skipped": self.skipped}
        return {"file": self._file, "within": within, **counts, "columns": vars(self).get("columns")}

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Which columns are labels, which are spare, and what the labels hold, as JSON values.

        It takes a pass of its own, since the last cell of a column can change what its first one means.
        """
        source, survey = self._source, Survey(self._source, self._layouts, None)
        labels = {one.key: one for layout in self._layouts for one in layout if one.kind == "label"}
        tallies = {} if source.read_label else {key: Tally() for key in labels}
        with _quietly(), closing(survey._rows):
            for row in islice(survey, source.rows_to_survey if tallies else 1):
                for key in tallies.keys() & row.keys():
                    tallies[key].add(row[key], row)
        decided = {}
        for key, tally in tallies.items():
            trained = source.trained_on.get("holding", {}).get(key)
            # The flags about labels don't concern a number that is an input.
            flags = source if labels[key].is_label or key == "label" else Source(source.path)
            decided[key] = asdict(decide_column(tally, flags, trained and LabelColumn(**trained)))
        return survey.names | {"holding": decided}

    def _label_reader(self, column: Column) -> Converter:
        source = self._source
        if source.read_label:
            return source.read_label
        value_of = LabelColumn(**self.columns["holding"][column.key]).value_of
        return _remembering(lambda value: value_of(as_label_cell(value, source)))

    def _choose(self, records: Records, fields: list[Field], sample: list[Any]) -> Choice:
        choice = choose_columns(records.name, fields, sample, self._layouts, self._source)
        shown = {column: found for column, found in choice.items() if found[0].values or not column.sparse}
        names = (f"{column.key} from {listing(f.name for f in found)}" for column, found in shown.items())
        logger.info(f"{records.name}: {', '.join(names)}")
        if any(column.kind == "messages" for layout in self._layouts for column in layout):
            check_unused(records.name, fields, choice, self._source)
        return choice

    def _read(self) -> Generator[Row, None, None]:
        while self._file < len(self._files):
            with closing(self._files[self._file]()) as records:
                yield from self._read_file(records)
            self._file, self._within, self._records = self._file + 1, None, None
        if not self._count:
            cause = f": all {self.skipped:,} have an empty text or label" if self.skipped else ""
            raise UserError(f"{self._source.path} has no rows{cause}.")

    def _read_file(self, records: Records) -> Iterator[Row]:
        if self._within is None and isinstance(records, AlignedText):
            records.check_lengths()
        # The sample is always the first rows, so that a resumed reader chooses the same columns.
        if not (sample := records.sample()):
            if len(self._files) > 1:
                logger.warning(f"{records.name} has no rows.")
            return
        if self._within is not None:
            records.seek(self._within)
        self._records = records
        empty: list[int] = []
        before = self.skipped
        choice = self._choose(records, find_fields(sample, records.columns), sample)
        try:
            for line, row in rows_of(records, choice, self._source, self._label_reader):
                if row is not None:
                    self._count += 1
                    yield row
                else:
                    self.skipped += 1
                    if len(empty) < LINES_NAMED:
                        empty.append(line)
        finally:
            # Also when a stream is left before its end.
            if empty:
                _warn_of_empty_rows(records, empty, self.skipped - before, self._source)


class Survey(Reader):
    """A first pass, whose labels are cells as they were typed."""

    names: dict[str, list[str]] = {}

    def _label_reader(self, column: Column) -> Converter:
        return _remembering(partial(as_label_cell, source=self._source))

    def _choose(self, records: Records, fields: list[Field], sample: list[Any]) -> Choice:
        choice = super()._choose(records, fields, sample)
        labels = [field.name for column in choice if column.is_label for field in choice[column]]
        spare = [
            f.name for f in fields if len(f.path) == 1 and f.name not in labels and not f.name.isdecimal()
        ]
        self.names = self.names or {"labels": labels, "spare": spare}
        return choice


def _remembering(convert: Converter) -> Converter:
    """A column of classes has a few texts, over and over. A list is made anew, since a task may change it."""
    known: dict[str, Any] = {}

    def look_up(cell: Any) -> Any:
        if type(cell) is not str:
            return convert(cell)
        if (value := known.get(cell)) is None:
            value = convert(cell)
            if len(known) < CELLS_REMEMBERED and not isinstance(value, list):
                known[cell] = value
        return value

    return look_up


@contextmanager
def _quietly() -> Iterator[None]:
    readers = logging.getLogger(__package__)
    readers.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        readers.setLevel(logging.NOTSET)


def read_rows(source: Source, layouts: Sequence[Layout], position: dict[str, Any] | None = None) -> Reader:
    """The rows of `source`, each file in the first of `layouts` that fits it."""
    return Reader(source, layouts, position)


class Original(NamedTuple):
    """A record as its file has it."""

    file: str
    line: int
    cells: list[tuple[str, Any]] | None
    """Each column's name and value, in a table or JSON."""


def read_originals(source: Source, layouts: Sequence[Layout]) -> Generator[Original, None, None]:
    """Every record that `read_rows` makes a row of, or leaves out."""
    for opener in _openers(source, layouts):
        with closing(opener()) as records:
            for line, record in records:
                cells = zip(records.columns, record) if records.columns else record.items()
                yield Original(records.name, line, list(cells) if records.is_table else None)


def signature(source: Source) -> str | None:
    """A value that changes whenever the content of `source` does; None if that can't be known."""
    if is_hub_name(source.path):
        return None if source.streaming else load_dataset(source)._fingerprint
    path, digest = local_path(source.path), hashlib.sha256()
    if is_saved_dataset(path):
        # Not the caches that `map` leaves beside the data.
        files = sorted(f for f in path.rglob("*") if f.is_file() and not f.name.startswith("cache-"))
    elif found := _image_folder(source):
        for file in found:
            digest.update(f"{file.absolute()!a}\n".encode())  # the cache sees to what images hold
        # The task decides whether it reads the images or the files beside them.
        files = data_files(split_folder(path, source), source)
    else:
        files = find_files(source.path, source)
    for file in files + (find_files(source.targets, source) if source.targets else []):
        try:
            with file.open("rb") as content:
                digest.update(f"{file.absolute()!a}".encode())
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise UserError(f"{file} can't be read: {error.strerror}.") from None
    return digest.hexdigest()


def _image_folder(source: Source) -> list[Path]:
    """All files of a folder that holds images; nothing for any other source."""
    path = local_path(source.path)
    files = without_evaluation(list(files_under(split_folder(path, source))), source) if path.is_dir() else []
    return files if any(map(is_image, files)) else []


def _openers(source: Source, layouts: Sequence[Layout]) -> list[Callable[[], Records]]:
    """A function for each file, which opens it."""
    path = local_path(source.path)
    if source.targets:
        texts, targets = find_files(source.path, source), find_files(source.targets, source)
        if len(texts) != len(targets):
            raise UserError(f"{source.path} is {len(texts)} file(s), but {source.targets} is {len(targets)}.")
        return [partial(open_aligned, text, target, source) for text, target in zip(texts, targets)]
    if is_hub_name(source.path) or is_saved_dataset(path):
        return [partial(open_dataset, source)]
    takes_images = any(column.kind == "image" for layout in layouts for column in layout)
    if takes_images and (files := _image_folder(source)):
        folder = split_folder(path, source)
        if table := image_table(folder):
            return [partial(open_file, table, source, layouts)]
        return [partial(open_image_folder, folder, files, source)]
    return [partial(open_file, file, source, layouts) for file in find_files(source.path, source)]


def _warn_of_empty_rows(records: Records, lines: list[int], count: int, source: Source) -> None:
    shown = [*map(str, lines), *([f"{count - len(lines):,} more"] if count > len(lines) else [])]
    numbers = " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
    where = f"{records.unit}s {numbers}" if count > 1 else f"{records.unit} {numbers}"
    what = "an empty text or label" + (", or one of --ignore_labels" if source.ignore_labels else "")
    logger.warning(f"{records.name}: left out {count:,} row(s) with {what}, on {where}.")
