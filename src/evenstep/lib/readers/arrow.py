"""Parquet files and everything that `datasets` loads: Hub data sets and `save_to_disk` folders."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.readers.files import choose_split, local_path
from evenstep.lib.readers.records import SAMPLE_ROWS, Records, read_by_library
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.values import ClassName

BATCH_ROWS = 256


def load_dataset(source: Source) -> Any:
    """The wanted split, as a Dataset or, when streaming from the Hub, an IterableDataset."""
    import datasets

    path = local_path(source.path)
    try:
        if path.is_dir():
            loaded = datasets.load_from_disk(str(path))
        else:
            config, streams = source.reading.dataset_config, source.streaming
            # A slice such as train[:10%] is passed on. A name is looked up below: dev may be validation.
            is_name = re.fullmatch(r"\w*", source.split or "") and source.split != "all"
            split = None if is_name else source.split
            loaded = datasets.load_dataset(source.path, config, split=split, streaming=streams)
    # The Hub, the network and the data set's files each fail with types of their own.
    except Exception as error:
        cause = f"{error} ({error.__cause__})" if error.__cause__ else error
        if path.is_dir():
            raise UserError(f"{source.path} can't be loaded: {cause}") from None
        raise UserError(
            f"{source.path} is no file or folder here, and loading it from the Hub failed: {cause}\n"
            f"--dataset_config and --{source.role}_split choose a part of a data set."
        ) from None
    return loaded[choose_split(loaded, source, source.path)] if isinstance(loaded, dict) else loaded


def _class_namer(feature: Any, with_names: bool) -> Callable[[Any], Any] | None:
    """A function that turns the ClassLabel numbers in a value into ClassNames; None if there are none."""
    if isinstance(feature, dict):
        namers = {key: namer for key, inner in feature.items() if (namer := _class_namer(inner, with_names))}

        def name_all(record: Any) -> Any:
            return record and record | {key: namer(record.get(key)) for key, namer in namers.items()}

        return name_all if namers else None
    if hasattr(feature, "feature"):
        item_namer = _class_namer(feature.feature, with_names)
        return item_namer and (lambda items: items and [item_namer(item) for item in items])
    if hasattr(feature, "int2str"):
        names = tuple(feature.names)
        carried = names if with_names else ()
        classes = {number: ClassName(name, number, len(names), carried) for number, name in enumerate(names)}
        classes[-1] = ClassName("", -1)
        return lambda number: classes.get(number, number)
    return None


class ArrowRecords(Records):
    """`rows` gives them from any row on."""

    unit, is_arrow = "row", True

    def __init__(self, name: str, features: Any, rows: Callable[[int], Iterator[Any]]) -> None:
        self.name, self.rows, self.done = name, rows, 0
        self.namers = {first: _class_namer(features, with_names=first) for first in (True, False)}

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for record in self.rows(self.done):
            self.done += 1
            namer = self.namers[self.done <= SAMPLE_ROWS]
            yield self.done, namer(record) if namer else record


class StreamedRecords(ArrowRecords):
    def __init__(self, name: str, dataset: Any) -> None:
        self.dataset = dataset.decode(False) if dataset.features else dataset
        super().__init__(name, dataset.features, lambda start: iter(self.dataset))

    def position(self) -> list[Any]:
        return [self.dataset.state_dict(), self.done]

    def seek(self, position: list[Any]) -> None:
        self.dataset.load_state_dict(position[0])
        self.done = position[1]


def open_dataset(source: Source) -> Records:
    dataset = load_dataset(source)
    if not hasattr(dataset, "__len__"):
        return StreamedRecords(source.path, dataset)
    # As Arrow, images stay undecoded.
    table = dataset.with_format("arrow")

    def rows(start: int) -> Iterator[Any]:
        for first in range(start, len(table), BATCH_ROWS):
            yield from table[first : first + BATCH_ROWS].to_pylist()

    return ArrowRecords(source.path, dataset.features, rows)


def open_parquet(path: Path) -> Records:
    from pyarrow import parquet

    def rows(start: int) -> Iterator[Any]:
        with read_by_library(path, "Parquet"), parquet.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                if start >= (count := file.metadata.row_group(group).num_rows):
                    start -= count
                    continue
                for batch in file.iter_batches(BATCH_ROWS, row_groups=[group]):
                    yield from batch.slice(min(start, len(batch))).to_pylist()
                    start = max(0, start - len(batch))

    features = None
    with read_by_library(path, "Parquet"):
        if b"huggingface" in ((schema := parquet.read_schema(path)).metadata or {}):
            import datasets

            features = datasets.Features.from_arrow_schema(schema)
    return ArrowRecords(str(path), features, rows)
