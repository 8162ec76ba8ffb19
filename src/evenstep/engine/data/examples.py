"""Encoded examples: what the planner and the loops know of the data."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from evenstep.engine.data.cache import Entry, Stored
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import extensions_of
from evenstep.lib.readers import Row, locate_row
from evenstep.task import Task

logger = logging.getLogger(__name__)

CHUNK = 1000  # rows
MOST_CHARACTERS_AT_ONCE = 1_000_000


def encode_rows(rows: Iterable[Row], task: Task) -> Iterator[Entry]:
    index, counts, firsts = 0, Counter[str](), dict[str, str]()
    extensions = extensions_of(task)
    for chunk in in_bounded_chunks(rows, extensions.longest_row):
        extensions.look_ahead(chunk)
        for row, encoded in zip(chunk, map(task.encode, chunk)):
            warnings: dict[str, str] = {}
            for example in encoded if isinstance(encoded, list) else [encoded]:
                numbers = (index, example.length, example.targets, example.truncated, "label" in row)
                yield example.data, tuple(map(int, numbers))
                warnings |= example.warnings or {}
            for warning, detail in warnings.items():
                counts[warning] += 1
                firsts.setdefault(warning, f"{locate_row(row)}: {detail}")
            index += 1
    for warning, count in counts.most_common(10):
        logger.warning(f"{count:,} of {index:,} rows {warning}. The first is {firsts[warning]}")


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def in_bounded_chunks(rows: Iterable[Row], longest: int | None) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += (size := characters_in(row))
        if longest and size > longest:
            raise UserError(
                f"{locate_row(row)}: this row has {size:,} characters, and this task takes at most "
                f"{longest:,} in one. Split it."
            )
        if len(chunk) == CHUNK or characters > MOST_CHARACTERS_AT_ONCE:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def characters_in(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], str | list | dict):
        return sum(map(characters_in, value))
    return sum(map(characters_in, value.values())) if isinstance(value, dict) else 0


def name_rows(task: Task, rows: Sequence[Row], indices: Iterable[int]) -> str:
    """For a message: the first few by their line, or else by their content."""
    indices = list(dict.fromkeys(indices))
    first = (rows[index] for index in indices[:3])
    names = [locate_row(row) if "_line" in row else f"the row `{task.describe(row)[:60]}`" for row in first]
    return "; ".join(names) + (f"; and {len(indices) - 3:,} more" if len(indices) > 3 else "")


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


@dataclass(frozen=True)
class Examples:
    """Examples by column. Only `data` is large, and it may stay on disk."""

    data: Sequence[dict[str, Any]]
    numbers: np.ndarray

    @staticmethod
    def of(entries: Iterable[Entry]) -> "Examples":
        entries = list(entries)
        numbers = np.array([numbers for _, numbers in entries], dtype=np.int32).reshape(-1, 5)
        return Examples([data for data, _ in entries], numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, indices: np.ndarray) -> "Examples":
        data = self.data[indices] if isinstance(self.data, Stored) else [self.data[i] for i in indices]
        return Examples(data, self.numbers[indices])

    @property
    def rows(self) -> np.ndarray:
        """The row that each example came from."""
        return self.numbers[:, 0]

    @property
    def lengths(self) -> np.ndarray:
        return self.numbers[:, 1]

    @property
    def targets(self) -> np.ndarray:
        return self.numbers[:, 2]

    def sizes(self) -> list[tuple[int, ...]]:
        """Each example's length, and that of every sequence in it: a source and a target are padded apart."""
        return [
            (length, *(len(value) for value in data.values() if is_sequence(value)))
            for length, data in zip(self.lengths.tolist(), self.data)
        ]

    def with_targets(self) -> "Examples":
        return self.take(np.flatnonzero(self.targets))

    def truncated_rows(self) -> np.ndarray:
        return np.unique(self.rows[self.numbers[:, 3] > 0])

    def unlabelled_rows(self) -> np.ndarray:
        return np.setdiff1d(self.rows, self.rows[(self.targets > 0) | (self.numbers[:, 4] > 0)])

    def rows_without_targets(self, *, labelled_only: bool) -> np.ndarray:
        candidates = self.rows[self.numbers[:, 4] > 0] if labelled_only else self.rows
        return np.setdiff1d(candidates, self.rows[self.targets > 0])
