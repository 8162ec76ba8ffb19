"""Finds a task. The contract is in base.py; any other file here is the built-in task of that name."""

import ast
import importlib.util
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

if TYPE_CHECKING:
    from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

BUILT_IN_TASKS = {
    path.stem.replace("_", "-"): path
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if path.stem != "base" and path.stem.isidentifier()
}
NoOptions = make_dataclass("NoOptions", [])
DEFAULT_TASK = min(BUILT_IN_TASKS, key=lambda name: name != "text-classification", default="")


def make_task(config: Config) -> "Task":
    task = task_class(config.task)(config)
    task.state = storage.read_model_notes(config.model).get("state", {})
    folder = Path(config.output_dir or "")
    if config.resume and storage.saved_steps(folder / "checkpoints"):
        # Not fitted again: training a tokenizer, for one, need not give the same result twice.
        summary = storage.read_if_there(folder / "run.json")
        task.state = summary.get("state", {})
        if storage.read_run_config(folder).get("model") == config.model:  # another is refused later
            task.model_commit = summary.get("model_commit")
    if config.lora and not getattr(task, "lora_task_type", None):
        raise UserError(f"--lora is for the built-in text tasks, not for {config.task}: leave it out.")
    for owner in BUILT_IN_TASKS if config.task in BUILT_IN_TASKS else ():
        for flag in fields(task_options(owner)):
            is_set = config.task_flags.get(flag.name) not in (None, flag.default)
            if is_set and flag.name not in config.options:
                logger.warning(f"--{flag.name} is for {owner}, and {config.task} ignores it.")
    return task


def task_class(task: str) -> Any:
    file, _, name = task.rpartition(":")
    if task in BUILT_IN_TASKS:
        module = importlib.import_module(f"{__name__}.{BUILT_IN_TASKS[task].stem}")
        own = [one for one in vars(module).values() if is_task(one) and inspect.getmodule(one) is module]
        if not own:
            raise UserError(f"{module.__file__} defines no task. Shared code goes in tasks/shared/.")
        return own[-1]
    if not file.endswith(".py"):
        names = ", ".join(BUILT_IN_TASKS)
        raise UserError(f"There is no task {task!r}. --task takes {names} or file.py:Class.")
    if not is_task(found := getattr(import_file(Path(file)), name, None)):
        raise UserError(f"{file} has no class {name} that derives from evenstep.Task. Check --task.")
    return found


def is_task(value: Any) -> bool:
    from evenstep.tasks.base import Task  # only now, since it imports torch

    return isinstance(value, type) and issubclass(value, Task)


def task_options(task: str) -> Any:
    """The dataclass of a task's own flags."""
    return (task in BUILT_IN_TASKS and options_in(BUILT_IN_TASKS[task])) or options_of(task_class(task))


def options_of(task: Any) -> Any:
    if task.Options is not None and not is_dataclass(task.Options):
        raise UserError(f"`Options` of {task.__name__} must be a dataclass: put @dataclass above it.")
    return task.Options or NoOptions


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


def import_file(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"The task file {path} doesn't exist. Give its path as --task path/to/file.py:Class.")
    path, name = path.resolve(), f"evenstep_task_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
