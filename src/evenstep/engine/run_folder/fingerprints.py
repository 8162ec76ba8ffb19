"""What a run was made from, besides its flags and its rows, and what has changed since."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.config import Config
from evenstep.engine.data.examples import Examples
from evenstep.engine.model.module import TaskModule
from evenstep.lib.errors import listing
from evenstep.lib.extensions import extensions_of
from evenstep.lib.source_code import IMPORTS, PACKAGE, PACKAGE_CODE, source_digest
from evenstep.lib.storage import changed_names, digest, model_checksums, model_source
from evenstep.task import Task

EXAMPLES_COMPARED = 2000

Fingerprints = dict[str, Any]


def fingerprints(module: TaskModule, config: Config, examples: Examples) -> Fingerprints:
    loop = find_spec(f"{PACKAGE.name}.train")
    return {
        **code_fingerprints(module.task),
        **model_fingerprints(module, config),
        "loop": loop and source_digest(Path(str(loop.origin))),
        "examples": digest(examples.numbers.astype("<i4"), list(numbers_in(examples))),
    }


def model_fingerprints(module: TaskModule, config: Config) -> Fingerprints:
    """Trained weights come from the checkpoint, so those of --model count only if some are frozen."""
    is_frozen = not all(weight.requires_grad for weight in module.model.parameters())
    base = extensions_of(module.task).base_model or (
        config.model and model_source(config.path_of(config.model))
    )
    files = model_checksums(base, weights=is_frozen and not config.from_scratch) if base else {}
    return {"model": files, "frozen": module.frozen_digest}


def changed_model(before: Fingerprints, now: Fingerprints) -> list[str]:
    changes = []
    if files := changed_names(before["model"], now["model"]):
        changes.append(f"the model that it began from has changed, in {listing(files, 5)}")
    if before["frozen"] != now["frozen"]:
        changes.append("the frozen weights that `build_model` makes have changed")
    return changes


def code_fingerprints(task: Task) -> Fingerprints:
    """Of the task's classes and, for a task file, all local modules in use. The names survive a move."""
    modules = (sys.modules.get(base.__module__) for base in type(task).__mro__)
    classes = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    imported = IMPORTS.scan(type(task))
    home = classes[0].parent if classes[0] in imported else None
    own = [file for file in imported if home or file in classes]
    shared = [file for file in PACKAGE_CODE if file in classes or PACKAGE / "bases" in file.parents]
    return {
        "own_code": {
            "/".join(f.parts[-1 if f.parent == home else -2 :]): imported[f] or source_digest(f) for f in own
        },
        "project_code": {file.relative_to(PACKAGE).as_posix(): PACKAGE_CODE[file] for file in shared},
    }


def numbers_in(examples: Examples) -> Iterator[str]:
    """Texts are left out, as they may be paths. Floats are rounded, as machines differ in the last bits."""
    for index in range(0, len(examples), -(-len(examples) // EXAMPLES_COMPARED)):
        data = examples.data[index]
        for value in data.values() if isinstance(data, dict) else [data]:
            with suppress(ValueError, TypeError, RuntimeError), np.errstate(over="ignore"):
                if not isinstance(value, str | bytes) and (array := np.asarray(value)).dtype.kind in "biuf":
                    yield digest(array.astype("<f2" if array.dtype.kind == "f" else "<i8"))


def edited(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """A module that is imported inside a function may be missing on either side."""
    return [name for name in before if before[name] != now.get(name, before[name])]


def changed_code(before: Fingerprints, now: Fingerprints) -> list[str]:
    files = [name for part in ("own_code", "project_code") for name in edited(before[part], now[part])]
    loops = {before["loop"], now.get("loop")} - {None}
    return [*files, "train.py"] if len(loops) > 1 else files


def compare_fingerprints(before: Fingerprints, now: Fingerprints) -> tuple[list[str], list[str]]:
    """The changes that are refused, and those that are only named.

    Code may change, so that a crash can be fixed and the run resumed. An edit of the user's task is refused
    only if the examples change too. An edit of the package is never refused, since it may be an upgrade.
    """
    refused, named = changed_model(before, now), []
    if files := changed_code(before, now):
        named.append(f"the code has changed, in {listing(files, 5)}")
    if before["examples"] != now["examples"]:
        if files := edited(before["own_code"], now["own_code"]):
            refused.append(f"the rows are encoded otherwise, after an edit of {listing(files, 5)}")
        else:
            named.append("the rows are encoded otherwise")
    return refused, named
