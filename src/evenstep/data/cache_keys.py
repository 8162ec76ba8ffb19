"""What decides whether a cache entry may be reused."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from evenstep.data.task_code import PACKAGE, own_files, project_files, source_digest, words_before_training
from evenstep.readers import Row
from evenstep.storage import digest, model_checksums, model_source, stamp
from evenstep.tasks.base import Task


def key_for(task: Task, *content: Any) -> str | None:
    """The cache's key for what this task makes of `content`."""
    config, kind = task.config, type(task)
    was_given = not kind.__module__.startswith("evenstep")  # to `run`, and may depend on any variable
    if was_given or not task.caches:
        return None
    # A user's code may read any flag, whatever that flag says it affects.
    code, words = code_of(kind)
    flags = config.flat(lambda flag: flag.affects == "examples")
    flags |= {name: value for name, value in config.flat().items() if name in words}
    return digest(kind.__name__, flags, code, repr(config.older_run), *content)


@cache
def code_of(kind: type) -> tuple[str, set[str]]:
    """People edit this code, and must not get examples that its old version made."""
    files = [
        *own_files(kind),
        *project_files(kind),
        *PACKAGE.glob("data/*.py"),
        *PACKAGE.glob("readers/*.py"),
        PACKAGE / "migration.py",
    ]
    return digest(sorted(map(source_digest, files))), words_before_training(kind)


def encoder_key(task: Task) -> list[Any]:
    """Whatever the model brings to encoding, such as its tokenizer's settings."""
    own, model = task.cache_key(), task.config.model  # first, since it may look up `model_commit`
    return [own, task.model_commit or model, model and model_checksums(model_source(model), weights=False)]


def linked_files(rows: Iterable[Row]) -> str | None:
    """Of the files that rows point to, such as images. These may change while their table doesn't."""
    stamps = [stamp(value) for row in rows for value in row.values() if isinstance(value, Path)]
    return digest(stamps) if stamps else None
