"""Importing a user's task file, as it is now on disk."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from evenstep.lib.errors import UserError
from evenstep.lib.source_code import IMPORTS, TASK_MODULE

importing: list[Path] = []
neighbours: set[str] = set()
"""The modules that task files have imported from their own folders. They are read again too."""
folders: set[str] = set()
"""What was put on sys.path for the last task file. Left there, its modules would hide the next one's."""


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"The task file {path} doesn't exist. Give its path as --task path/to/file.py:Class.")
    path = path.resolve()
    while neighbours:
        sys.modules.pop(neighbours.pop(), None)
    sys.path[:] = [folder for folder in sys.path if folder not in folders]
    folders.clear()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
        folders.add(str(path.parent))
    importlib.invalidate_caches()
    IMPORTS.scan()
    module = sys.modules[TASK_MODULE + path.stem] = ModuleType(TASK_MODULE + path.stem)
    module.__file__, before = str(path), set(sys.modules)
    # Python takes cached bytecode for current if an edit keeps a file's size and its second.
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    importing.append(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        IMPORTS.scan()
        importing.pop()
        sys.dont_write_bytecode = wrote_none
        neighbours.update(name for name in sys.modules.keys() - before if is_beside(path, name))
    return module


def is_beside(path: Path, module: str) -> bool:
    top = path.with_name(module.partition(".")[0])
    file = Path(vars(sys.modules[module] or object).get("__file__") or "")
    return file == top.with_suffix(".py") or top in file.parents


def refuse_run_on_import() -> None:
    if importing:
        raise UserError(
            f"{importing[-1]} starts a run when it is imported to find its task. "
            'Put that call under `if __name__ == "__main__":`.'
        )
