"""From --task to a class, and back."""

import importlib
import inspect
import sys
from dataclasses import is_dataclass, make_dataclass
from pathlib import Path
from typing import Any

from evenstep.cli.task_files import import_file
from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.source_code import PACKAGE

BUILT_IN_TASKS = {
    path.stem.replace("_", "-"): path
    for path in sorted(PACKAGE.glob("tasks/[a-z]*.py"))
    if path.stem.isidentifier()
}
NO_FILE = "<python>"
DEFAULT_TASK = min(BUILT_IN_TASKS, key=lambda name: name != "text-classification", default="")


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
