"""Finds a task. The contract is in base.py; any other file here is the built-in task of that name."""

import ast
import importlib
import inspect
import logging
import sys
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from evenstep import storage
from evenstep.config import Config, option
from evenstep.errors import UserError
from evenstep.stored_runs import read_run_config, read_summary
from evenstep.task_files import import_file

if TYPE_CHECKING:
    from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

BUILT_IN_TASKS = {
    path.stem.replace("_", "-"): path
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if path.stem != "base" and path.stem.isidentifier()
}
NO_FILE = "<python>"
NoOptions = make_dataclass("NoOptions", [])
DEFAULT_TASK = min(BUILT_IN_TASKS, key=lambda name: name != "text-classification", default="")


def make_task(config: Config) -> "Task":
    from evenstep.migration import keep_older_rules  # only now, so that --help needn't import the readers

    task = (config.task_class or task_class(config.task))(config)
    notes = storage.read_model_notes(config.model, config.revision)
    task.state, config.trained_on = notes.get("state", {}), notes.get("columns") or {}
    folder = Path(config.output_dir or "")
    if config.resume and storage.saved_steps(folder / "checkpoints"):
        # Not fitted again: training a tokenizer, for one, need not give the same result twice.
        summary = read_summary(folder)
        task.state, task.always_fits = summary.get("state", {}), False
        task.surveyed = summary.get("surveyed", {})
        if read_run_config(folder).get("model") == config.model:  # another is refused later
            task.model_commit = summary.get("model_commit")
    if config.resume and (storage.saved_steps(folder / "checkpoints") or (folder / "model").exists()):
        keep_older_rules(config, read_summary(folder))
    elif "eval_data" in config.inherited and not config.resume:  # eval.py, on the run's own rows
        keep_older_rules(config, read_summary(Path(str(config.model))))
    if config.lora and getattr(task, "lora_task_type", None) is None:
        raise UserError(f"--lora is for the built-in tasks, not for {config.task}: leave it out.")
    for owner in BUILT_IN_TASKS if config.task in BUILT_IN_TASKS else ():
        for flag in fields(built_in_options(owner)):
            is_set = config.task_flags.get(flag.name) not in (None, flag.default)
            if is_set and flag.name not in config.options:
                logger.warning(f"--{flag.name} is for {owner}, and {config.task} ignores it.")
    return task


def task_class(task: str) -> Any:
    """A user's file is read afresh at each call, so that an edit counts in a notebook's next run."""
    file, _, name = task.rpartition(":")
    if task in BUILT_IN_TASKS:
        module = importlib.import_module(f"{__name__}.{BUILT_IN_TASKS[task].stem}")
        own = [one for one in vars(module).values() if is_task(one) and inspect.getmodule(one) is module]
        if not own:
            raise UserError(f"{module.__file__} defines no task. Shared code goes in tasks/shared/.")
        return own[-1]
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


def __getattr__(name: str) -> Any:
    """`from evenstep.tasks import TextClassification`, without --help having to import it."""
    if home := {"TextTask": "shared.text", "pad": "base"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    for kind in map(task_class, BUILT_IN_TASKS if name[0].isupper() else ()):
        if kind.__name__ == name:
            return kind
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_task(value: Any) -> bool:
    from evenstep.tasks.base import Task  # only now, since it imports torch

    return isinstance(value, type) and issubclass(value, Task)


def built_in_options(task: str) -> Any:
    """The dataclass of a built-in task's own flags, found without importing the task if that can be done."""
    return options_in(BUILT_IN_TASKS[task]) or options_of(task_class(task)) if task else NoOptions


def options_of(task: Any) -> Any:
    options = getattr(task, "Options", None)
    if options is not None and not is_dataclass(options):
        raise UserError(f"`Options` of {task.__name__} must be a dataclass: put @dataclass above it.")
    return options or NoOptions


@cache
def options_in(path: Path) -> Any:
    """Run only a file's `class Options`, so that --help needn't wait for torch. None if it needs the rest."""
    names = {"dataclass": dataclass, "option": option, "Literal": Literal, "Options": NoOptions}
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ClassDef) and node.name == "Options":
            try:
                exec(compile(ast.Module([node], []), path, "exec"), names)
            except NameError:
                return None
    return names["Options"] if is_dataclass(names["Options"]) else None
