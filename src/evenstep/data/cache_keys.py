"""What decides whether a cache entry may be reused."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from evenstep.data.sources import PACKAGE
from evenstep.storage import digest
from evenstep.tasks.base import Task


def key_for(task: Task, *content: Any) -> str | None:
    """The cache's key for what this task makes of `content`."""
    config = task.config
    was_given = not type(task).__module__.startswith("evenstep")  # to `run`, and may depend on any variable
    if was_given or not task.caches:
        return None
    # A user's task may read any flag, whatever that flag says it affects.
    flags = config.flat(lambda flag: flag.affects == "examples" or ":" in config.task) | {"output_dir": None}
    return digest(type(task).__name__, flags, code_digest(type(task)), *content)


@cache
def code_digest(kind: type) -> str:
    """People edit this code, and must not get examples that its old version made. The loops encode none."""
    modules = [sys.modules.get(base.__module__) for base in kind.__mro__ if issubclass(base, Task)]
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    folders = {PACKAGE / "data", PACKAGE / "readers", *(file.parent for file in files)}
    paths = (path for folder in folders for path in folder.glob("*.py"))
    return digest(sorted(digest(path) for path in paths if path.name not in ("train.py", "eval.py")))
