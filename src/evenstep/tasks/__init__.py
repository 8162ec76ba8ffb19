"""Finds a task by its name or its file. The contract is in base.py."""

import importlib
import importlib.util
import sys
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from evenstep.errors import UserError

BUILT_IN = {
    "text-classification": "text_classification:TextClassification",
    "causal-lm": "causal_lm:CausalLM",
    "chat": "chat:Chat",
    "seq2seq": "seq2seq:Seq2Seq",
    "token-classification": "token_classification:TokenClassification",
    "image-classification": "image_classification:ImageClassification",
}


def task_class(task: str) -> Any:
    if task in BUILT_IN:
        module, name = BUILT_IN[task].split(":")
        return getattr(importlib.import_module(f"evenstep.tasks.{module}"), name)
    file, _, name = task.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"There is no task {task!r}. --task takes {', '.join(BUILT_IN)} or file.py:Class.")
    found = getattr(import_file(Path(file)), name, None)
    if not (
        isinstance(found, type) and issubclass(found, importlib.import_module("evenstep.tasks.base").Task)
    ):
        raise UserError(f"{file} has no class {name} that derives from evenstep.Task. Check --task.")
    return found


def task_options(task: str) -> type | None:
    """The dataclass of a user's task's own flags. Built-in tasks have none, and aren't imported for this."""
    options = None if task in BUILT_IN else task_class(task).Options
    if options is not None and not is_dataclass(options):
        raise UserError(f"`Options` of {task} must be a dataclass: put @dataclass above it.")
    return options  # type: ignore[return-value]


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
