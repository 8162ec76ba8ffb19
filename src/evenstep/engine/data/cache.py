"""Rows and examples on disk, in `datasets`' cache: made by one process, memory-mapped by all."""

import json
import logging
import mmap
import os
import pickle
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from torch import Tensor

from evenstep.lib.errors import UserError
from evenstep.lib.storage import checksum, remove, write_json, written_aside

if sys.platform != "win32":  # which by itself refuses to delete a file that is open
    import fcntl

logger = logging.getLogger("evenstep")

DAYS_KEPT = 30
OWN_FILES = ("[!.]*.entry", "[!.]*.arrow", ".partial-*", "tmp*")  # other checkouts may write Arrow entries
Entry = tuple[Any, tuple[int, ...]]
"""A value to store, and some numbers about it that can be read without unpickling it."""


class Pickles:
    """An entry's bytes: each value's pickle, all their numbers in int32, and the pickles' bounds in int64."""

    def __init__(self, content: mmap.mmap | bytes, count: int) -> None:
        self.content, self.count = memoryview(content), count
        self.bounds = self.content[-8 * (count + 1) :].cast("q")

    def __reduce__(self) -> tuple:
        return Pickles, (self.content.tobytes(), self.count)

    def load(self, place: int) -> Any:
        return pickle.loads(self.content[self.bounds[place] : self.bounds[place + 1]])

    def numbers(self) -> np.ndarray:
        flat = np.frombuffer(self.content[self.bounds[-1] : -self.bounds.nbytes], np.int32).copy()
        return flat.reshape(self.count, -1 if self.count else 0)


@dataclass(frozen=True)
class Stored(Sequence):
    """A list of Python values that stays on disk. Pickled one by one, so no type is guessed or changed."""

    values: Pickles
    numbers: np.ndarray
    order: np.ndarray
    summary: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return replace(self, order=self.order[index])
        return self.values.load(int(self.order[index]))

    def __iter__(self) -> Iterator[Any]:
        return map(self.values.load, self.order.tolist())


def cache_folder() -> Path:
    """To ask `datasets` would import it and pandas, which take 90 MB."""
    folder = Path(os.environ.get("HF_DATASETS_CACHE", f"{HF_HOME}/datasets")) / "evenstep"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Can't write to the cache, {folder}: {error.strerror}. Set HF_DATASETS_CACHE to another folder."
        ) from error
    return folder


def cached(
    key: str | None,
    make: Callable[[dict[str, Any]], Iterable[Entry]],
    is_current: Callable[[Stored], bool] = lambda stored: True,
) -> Stored:
    """Store what `make` yields, unless it is stored under this key. With no key, it is made every time.

    `make` may put JSON values in the dict that it is given; they come back as `summary`. Its messages are
    stored too, so that a warning isn't lost with the second run.
    """
    folder = cache_folder()
    if key is None:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as private:
            write_entries(Path(private) / "data.entry", make)
            return replayed(read_entries(Path(private) / "data.entry"))
    path = folder / f"{key}.entry"
    # A file lock and not a barrier: it also does the right thing for machines that share no cache.
    with FileLock(path.with_suffix(".lock")):
        try:
            if is_current(stored := read_entries(path)):
                return replayed(stored)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError):
            logger.warning(f"{path} in the cache is damaged, and is made again.")
        write_entries(path, make)
        return replayed(read_entries(path))


def write_entries(path: Path, make: Callable[[dict[str, Any]], Iterable[Entry]]) -> None:
    summary: dict[str, Any] = {}
    numbers, bounds = array("i"), array("q", [0])
    with collecting_messages() as records, written_aside(path) as partial, partial.open("wb") as file:
        pickler = Compact(file)
        for value, own_numbers in make(summary):
            pickler.dump(value)
            pickler.clear_memo()
            numbers.extend(own_numbers)
            bounds.append(file.tell())
        file.writelines([numbers, bounds])
    summary["messages"] = [(record.levelno, record.getMessage()) for record in records]
    notes = {"summary": summary, "count": len(bounds) - 1, "checksum": checksum(path)}
    write_json(path.with_suffix(".json"), notes)


class Compact(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A slice of a tensor would be pickled with all of that tensor."""
        is_slice = (
            type(value) is Tensor and not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes
        )
        return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_slice else NotImplemented


def read_entries(path: Path) -> Stored:
    notes = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    if notes["checksum"] != checksum(path):
        raise ValueError("it has changed")
    with hold(path) as file:  # the mapping goes on holding it
        values = Pickles(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), notes["count"])
    return Stored(values, values.numbers(), np.arange(values.count), notes["summary"])


def replayed(stored: Stored) -> Stored:
    for level, message in stored.summary["messages"]:
        logger.log(level, message)
    return stored


def hold(path: Path, *, alone: bool = False) -> BinaryIO:
    """Any number of runs may hold an entry. `alone` raises OSError if one does."""
    file = path.open("r+b" if alone else "rb")
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    with suppress(OSError):  # it may be another user's
        os.utime(path)
    return file


def remove_unused() -> None:
    """Also what killed runs left half written."""
    folder, oldest = cache_folder(), time.time() - DAYS_KEPT * 24 * 3600
    for path in [path for pattern in OWN_FILES for path in folder.glob(pattern)]:
        with suppress(OSError):  # it is held, or another process was first
            if path.stat().st_mtime < oldest:
                with FileLock(path.with_suffix(".lock"), timeout=0):
                    if path.is_file():
                        hold(path, alone=True).close()
                    for part in (path, path.with_suffix(".json")):
                        remove(part)
                remove(path.with_suffix(".lock"))


@contextmanager
def collecting_messages() -> Iterator[list[logging.LogRecord]]:
    """Collect our messages instead of showing them."""
    collector, before = BufferingHandler(sys.maxsize), (logger.handlers, logger.propagate, logger.level)
    logger.handlers, logger.propagate = [collector], False
    logger.setLevel(logging.INFO)
    try:
        yield collector.buffer
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
