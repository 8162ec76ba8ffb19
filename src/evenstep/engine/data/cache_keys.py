"""What decides whether a cache entry may be reused."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.engine.data.cache import Entry, Stored, cached
from evenstep.lib.extensions import extensions_of
from evenstep.lib.readers import Row
from evenstep.lib.source_code import IMPORTS, PACKAGE, PACKAGE_CODE, is_on_disk
from evenstep.lib.storage import as_json, digest, model_checksums, model_source, stamp
from evenstep.task import Task


def key_for(task: Task, config: Config, *content: Any) -> str | None:
    """The cache's key for what this task makes of `content`. None if it must not be cached."""
    kind = type(task)
    was_given = not kind.__module__.startswith("evenstep")  # to `run`, and may depend on any variable
    if was_given or not extensions_of(task).caches:
        return None
    # After an edit, the code that runs may be the old or the new. Neither may be stored as the other's work.
    own = IMPORTS.scan(kind)
    if PACKAGE_CODE.keys() != set(PACKAGE.rglob("*.py")) or not is_on_disk(PACKAGE_CODE | own):
        return None
    code = list(PACKAGE_CODE.values()), {str(file): known for file, known in own.items()}
    flags = config.flat(lambda flag: flag.affects == "examples") | config.options
    return digest(kind.__name__, flags, code, repr(config.rules), *content)


def cached_for_task(
    key: str | None,
    config: Config,
    make: Callable[[dict[str, Any]], Iterable[Entry]],
    is_current: Callable[[Stored], bool] = lambda stored: True,
) -> Stored:
    """As `cached`. A task may read any flag and import any file as it works, so the entry records which."""

    def make_and_record(summary: dict[str, Any]) -> Iterator[Entry]:
        yield from make(summary)
        summary["flags"] = as_json({name: getattr(config, name) for name in config.read_by_task})
        summary["code"] = {str(file): known for file, known in IMPORTS.scan().items()}

    def still_holds(stored: Stored) -> bool:
        flags, code = stored.summary["flags"], stored.summary["code"]
        has_same_flags = flags == as_json({name: getattr(config, name) for name in flags})
        return has_same_flags and is_on_disk(dict(zip(map(Path, code), code.values()))) and is_current(stored)

    return cached(key, make_and_record, still_holds)


def encoder_key(task: Task, config: Config) -> list[Any]:
    """Whatever the model brings to encoding, such as its tokenizer's settings."""
    files = config.model and model_checksums(model_source(config.path_of(config.model)), weights=False)
    return [task.cache_key(), extensions_of(task).model_commit or config.model, files]


def linked_files(rows: Iterable[Row]) -> str | None:
    """Of the files that rows point to, such as images. These may change while their table doesn't."""
    stamps = [stamp(value) for row in rows for value in row.values() if isinstance(value, Path)]
    return digest(stamps) if stamps else None
