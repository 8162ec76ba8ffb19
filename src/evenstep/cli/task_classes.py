"""From --task to a class, and back. A user's file is imported as it is on disk now."""

import importlib
import inspect
import sys
from dataclasses import is_dataclass, make_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.source_code import IMPORTS, PACKAGE, TASK_MODULE

BUILT_IN_TASKS = {
    path.stem.replace("_", "-"): path
    for path in sorted(PACKAGE.glob("tasks/[a-z]*.py"))
    if path.stem.isidentifier()
}
NO_FILE = "<python>"
DEFAULT_TASK = min(BUILT_IN_TASKS, key=lambda name: name != "text-classification", default="")
importing: list[Path] = []
neighbours: set[str] = set()
"""The modules that task files have imported from their own folders. They are read again too."""
folders: set[str] = set()
"""What was put on sys.path for the last task file. Left there, its modules would hide the next one's."""


def task_class(task: str) -> Any:
    """A user's file is read again at each call, so that an edit counts in a notebook's next run."""
    file, _, name = task.rpartition(":")
    if task in BUILT_IN_TASKS:
        if not (kind := built_in_class(task)):
            raise UserError(f"{BUILT_IN_TASKS[task]} defines no task. Move shared code out of tasks/.")
        return kind
    if file == NO_FILE:
        raise UserError(
            f"The task {name} was defined in a notebook or a function, where it can't be found again. "
            f"Pass it once more: run(task={name}, ...)."
        )
    if not file.endswith(".py"):
        names = ", ".join(BUILT_IN_TASKS)
        raise UserError(f"There is no task {task!r}. --task takes {names} or file.py:Class.")
    if not is_task(found := getattr(import_file(Path(file)), name, None)):
        raise UserError(f"{file} has no class {name} that derives from evenstep.Task. Check --task.")
    return found


def built_in_class(task: str) -> Any:
    """The last task that its file defines."""
    module = importlib.import_module(f"evenstep.tasks.{BUILT_IN_TASKS[task].stem}")
    own = [one for one in vars(module).values() if is_task(one) and inspect.getmodule(one) is module]
    return own[-1] if own else None


def name_of(kind: type) -> str:
    """What a run folder calls a task that was given as a class."""
    if not is_task(kind):
        raise UserError(f"{kind.__name__} must derive from evenstep.Task or evenstep.DatasetTask.")
    module = sys.modules.get(kind.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix != ".py" or not file.is_file() or getattr(module, kind.__qualname__, None) is not kind:
        return f"{NO_FILE}:{kind.__name__}"
    built_in = (name for name, path in BUILT_IN_TASKS.items() if path == file and task_class(name) is kind)
    return next(built_in, f"{file}:{kind.__name__}")


def is_task(value: Any) -> bool:
    from evenstep.task import Task  # only now, since it imports torch

    return isinstance(value, type) and issubclass(value, Task)


def options_of(task: Any) -> Any:
    options = getattr(task, "Options", None)
    if options is not None and not is_dataclass(options):
        raise UserError(f"`Options` of {task.__name__} must be a dataclass: put @dataclass above it.")
    return options or make_dataclass("Options", [])


def infer_task(flags: Config) -> str:
    """The built-in task for a model that evenstep didn't train, by its architecture."""
    from evenstep.lib.model_files import ModelFiles  # only now, since it imports transformers

    config = ModelFiles(flags, str(flags.model)).load_config()
    for name in [*(config.architectures or ()), *(["EncoderDecoder"] if config.is_encoder_decoder else ())]:
        for task in BUILT_IN_TASKS:
            if name.endswith(getattr(built_in_class(task), "architectures", ())):
                return task
    raise UserError(f"{flags.model} has no head that tells its task. Give --task, or train it first.")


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
