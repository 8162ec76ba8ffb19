"""What a run was made from, besides its flags and its rows, and what has changed since."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.data.examples import Examples
from evenstep.data.task_code import PACKAGE, own_files, project_files, source_digest
from evenstep.errors import listing
from evenstep.module import TaskModule
from evenstep.storage import changed_names, digest, model_checksums, model_source
from evenstep.tasks.base import Task

EXAMPLES_COMPARED = 2000

Fingerprints = dict[str, Any]


def fingerprints(module: TaskModule, examples: Examples) -> Fingerprints:
    """Trained weights come from the checkpoint, so those of --model count only if some are frozen."""
    task, is_frozen = module.task, not all(weight.requires_grad for weight in module.parameters())
    source = model_source(task.config.model) if task.config.model else None
    base = task.files.base if "files" in vars(task) else source  # type: ignore[attr-defined]
    loop = find_spec(f"{PACKAGE.name}.train")
    return code_fingerprints(task) | {
        "loop": loop and source_digest(Path(str(loop.origin))),
        "model": model_checksums(base, weights=is_frozen and not task.config.from_scratch) if base else {},
        "frozen": module.frozen_digest,
        "examples": digest(examples.numbers.astype("<i4"), list(numbers_in(examples))),
    }


def code_fingerprints(task: Task) -> Fingerprints:
    """By names that stay the same when the code is moved."""
    own = own_files(type(task))
    names = ["/".join(file.parts[-1 - (file.parent != own[0].parent) :]) for file in own]
    return {
        "own_code": dict(zip(names, map(source_digest, own))),
        "project_code": {
            file.relative_to(PACKAGE).as_posix(): source_digest(file) for file in project_files(type(task))
        },
    }


def numbers_in(examples: Examples) -> Iterator[str]:
    """Not their texts, which may be paths. Fractions are rounded, since machines differ in the last bits."""
    for index in range(0, len(examples), -(-len(examples) // EXAMPLES_COMPARED)):
        data = examples.data[index]
        for value in data.values() if isinstance(data, dict) else [data]:
            with suppress(ValueError, TypeError, RuntimeError), np.errstate(over="ignore"):
                if not isinstance(value, str | bytes) and (array := np.asarray(value)).dtype.kind in "biuf":
                    yield digest(array.astype("<f2" if array.dtype.kind == "f" else "<i8"))


def changed_code(before: Fingerprints, now: Fingerprints) -> list[str]:
    files = [name for part in ("own_code", "project_code") for name in changed_names(before[part], now[part])]
    return files + ["train.py"] * (now.get("loop", before["loop"]) != before["loop"])


def compare_fingerprints(before: Fingerprints, now: Fingerprints) -> tuple[list[str], list[str]]:
    """The changes that are refused, and those that are only named.

    Code must be free to change, or a crash couldn't be mended. A user's edit is refused where it is seen to
    encode the rows otherwise. The package's own may be an upgrade, with a correction.
    """
    refused, named = [], []
    if files := changed_names(before["model"], now["model"]):
        refused.append(f"the model that it began from has changed, in {listing(files, 5)}")
    if files := changed_code(before, now):
        named.append(f"the code has changed, in {listing(files, 5)}")
    if before["frozen"] != now["frozen"]:
        refused.append("the frozen weights that `build_model` makes have changed")
    if before["examples"] != now["examples"]:
        edited = changed_names(before["own_code"], now["own_code"])
        change = "the rows are encoded otherwise" + f", after an edit of {listing(edited, 5)}" * bool(edited)
        (refused if edited else named).append(change)
    return refused, named
