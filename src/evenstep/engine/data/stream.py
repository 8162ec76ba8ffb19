"""--streaming: every process reads the same stream, and shuffles it in the same fixed blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count, islice
from typing import Any

import numpy as np

from evenstep.config import Config
from evenstep.engine.data.cache import Entry, collecting_messages
from evenstep.engine.data.examples import Examples, encode_rows
from evenstep.engine.data.global_batches import GlobalBatch, shuffled
from evenstep.engine.data.overlap import hash_inputs
from evenstep.lib.errors import UserError
from evenstep.lib.readers import Reader, Row, Source, read_rows
from evenstep.lib.storage import digest
from evenstep.task import Task


def rows_digest(rows: list[Row]) -> str:
    """Of the rows' values, wherever their file lies."""
    return digest([{key: row[key] for key in row if key not in ("_file", "_line")} for row in rows])


@dataclass
class Stream:
    task: Task
    config: Config
    source: Source
    held_out: frozenset[int] = frozenset()
    """Rows of the first block that are kept for evaluation."""

    held_inputs: np.ndarray | None = None
    """Their loose hashes. A later row that repeats one of them isn't trained on either."""

    def blocks(self, first: int = 0, place: Any = None) -> Iterator[tuple[int, Any, list[Row]]]:
        """Each block's number, the place where it starts in the file, and its rows."""
        size = self.config.shuffle_rows
        rows: Iterator[Row]
        if place is not None:
            rows = read_rows(self.source, self.task.layouts, place)
        else:
            rows = iter(self.task.read(self.source))
            if first:  # a task's own reader can't seek
                rows = islice(rows, first * size, None)
        for number in count(first):
            place = rows.position() if isinstance(rows, Reader) and number else None
            block = list(islice(rows, size))
            if not block:
                return
            yield number, place, list(self.task.regroup(block))

    def first_block(self) -> list[Row]:
        with collecting_messages():  # training reads it again, and its messages are shown then
            return next(self.blocks(), (0, None, []))[2]

    def global_batches(self, position: dict[str, Any] | None) -> Iterator[GlobalBatch]:
        """From `position` on. With --max_steps it never ends. A batch may span blocks, but not epochs."""
        config = self.config
        first, passes = position["epoch"] if position else 0, int(config.num_train_epochs or 1)
        for epoch in count(first) if config.max_steps > 0 else range(first, passes):
            examples = self._examples(epoch, position)
            while batch := list(islice(examples, config.batch_size)):
                entries, ids, positions, rows = zip(*batch)
                encoded = Examples.of(entries)
                encoded.rows[:] = range(len(rows))
                yield GlobalBatch(encoded, np.array(ids), epoch, positions[-1], rows)
            position = None

    def _examples(self, epoch: int, start: dict[str, Any] | None) -> Iterator[tuple[Entry, int, dict, Row]]:
        """One pass: each example, its id, the position just after it, and its row."""
        for number, place, rows in self.blocks(start["block"], start["place"]) if start else self.blocks():
            here = {"epoch": epoch, "block": number, "place": place, "digest": rows_digest(rows)}
            if start and start["digest"] != here["digest"]:
                raise UserError(
                    f"{self.source.path} has changed since the checkpoint, in block {number} of the stream. "
                    "Restore it, or start a new run with another --output_dir."
                )
            kept = [row for index, row in enumerate(rows) if number or index not in self.held_out]
            if self.held_inputs is not None and kept:
                _, loose = hash_inputs(self.task, kept)
                kept = list(compress(kept, np.isin(loose, self.held_inputs, invert=True)))
            examples = Examples.of(encode_rows(kept, self.task)).with_targets()
            order = shuffled(len(examples), self.config.seed, epoch, number)
            for offset in range(start["offset"] if start else 0, len(order)):
                index = int(order[offset])
                entry = (examples.data[index], tuple(examples.numbers[index]))
                yield entry, (number << 32) + index, here | {"offset": offset + 1}, kept[examples.rows[index]]
            start = None
