"""Digests of the code that is running, which is not the code on disk once a file has been edited."""

import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import psutil

from evenstep.lib.storage import digest

PACKAGE = Path(__file__).parents[1]
TASK_MODULE = "evenstep_task_"
"""What the name of a task file's module begins with."""
LIBRARIES = {
    PACKAGE.name,
    "torch",
    "transformers",
    "accelerate",
    "datasets",
    "peft",
    *sys.stdlib_module_names,
}
"""These are not the user's code, even where they are installed from a checkout."""

Digests = dict[Path, str | None]


def source_digest(file: Path) -> str | None:
    return digest(file.read_bytes().replace(b"\r\n", b"\n")) if file.is_file() else None


PACKAGE_CODE: Digests = {file: source_digest(file) for file in sorted(PACKAGE.rglob("*.py"))}
"""As it was at `import evenstep`."""


class Imports:
    """The user's modules, each with the digest that its file had when it was imported."""

    def __init__(self) -> None:
        self.digests: WeakKeyDictionary[ModuleType, str | None] = WeakKeyDictionary()
        self.scanned_at = psutil.Process().create_time()

    def scan(self, kind: type = object) -> Digests:
        """Of the task files, only those of `kind` are listed. None is a file edited around its import."""
        since, self.scanned_at = self.scanned_at, time.time()
        found, wanted = {}, {base.__module__ for base in kind.__mro__}
        for name, module, file in own_modules():
            if module not in self.digests:  # so it was imported after `since`
                is_older = file.is_file() and max(file.stat().st_mtime, file.stat().st_ctime) <= since
                self.digests[module] = source_digest(file) if is_older else None
            if name in wanted or not name.startswith((TASK_MODULE, "__m")):  # as __main__
                found[file] = self.digests[module]
        return found


IMPORTS = Imports()


def own_modules() -> Iterator[tuple[str, ModuleType, Path]]:
    """All that are imported, short of installed libraries."""
    installed = sysconfig.get_path("stdlib")
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in LIBRARIES and type(module) is ModuleType:
            file = str(vars(module).get("__file__"))
            if file.endswith(".py") and "-packages" not in file and not file.startswith(installed):
                yield name, module, Path(file)


def is_on_disk(code: Digests) -> bool:
    """Whether these files are still as they were."""
    return all(known and source_digest(file) == known for file, known in code.items())
