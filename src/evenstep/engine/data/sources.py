"""From the data flags to the `Source` of a split."""

import runpy
from dataclasses import fields
from pathlib import Path
from typing import Literal

from filelock import FileLock

from evenstep.config import Config, ReadingFlags
from evenstep.engine.data.cache import cache_folder
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import extensions_of
from evenstep.lib.readers import Source, files_named
from evenstep.lib.source_code import PACKAGE
from evenstep.lib.storage import written_aside
from evenstep.task import Task

Role = Literal["train", "eval"]
COLUMN_FLAGS = ("text_column", "text_pair_column", "image_column", "label_column")
DRAWN_SAMPLES = {f"sample:{script.stem}": script for script in PACKAGE.glob("samples/*.py")}


def make_source(task: Task, config: Config, role: Role, *, needs_labels: bool = True) -> Source:
    extensions = extensions_of(task)
    path = config.train_data or task.sample if role == "train" else config.eval_data or extensions.eval_sample
    if path is None:
        raise UserError(f"This task has no sample of its own: give --{role}_data.")
    if script := DRAWN_SAMPLES.get(path):
        path = str(drawn_sample(script))
    chosen = {flag: getattr(config, flag) for flag in COLUMN_FLAGS if getattr(config, flag) is not None}
    # Column flags are meant for the training file; the evaluation file may name its columns otherwise.
    meant_elsewhere = set(chosen) if needs_labels else config.inherited
    source = Source(
        path,
        role,
        targets=getattr(config, f"{role}_targets"),
        chosen=chosen,
        hints=frozenset(meant_elsewhere if role == "eval" else ()),
        needs_labels=needs_labels,
        without=evaluation_files(config, path) if role == "train" else (),
        classes=tuple(config.labels or (() if needs_labels else extensions.class_names)),
        problem_type=config.problem_type,
        trained_on=config.trained_on if role == "eval" else {},
        ignore_columns=tuple(config.ignore_columns or ()),
        keeps_lines=extensions.keeps_lines,
        rows_to_survey=config.shuffle_rows if config.streaming and role == "train" else None,
        strict=config.rules.strict,
        reading=ReadingFlags(**{flag.name: getattr(config, flag.name) for flag in fields(ReadingFlags)}),
        label_separator=config.label_separator,
        ignore_labels=tuple(config.ignore_labels or ()),
        streaming=config.streaming and role == "train",
    )
    return config.rules.source(source, config)


def evaluation_files(config: Config, train_data: str) -> tuple[str, ...]:
    """The files to keep out of training. None where --eval_data contains it, and splits go by name."""
    kept_out: list[Path] = []
    sets = [(one["eval_data"], one["eval_targets"]) for one in config.eval_sets.values()]
    for data, targets in sets or [(config.eval_data, config.eval_targets)]:
        found = [path.resolve() for name in (data, targets) if name for path in files_named(name)]
        is_around = any(Path(train_data).resolve().is_relative_to(path) for path in found)
        kept_out += [] if is_around or data == train_data else found
    return tuple(map(str, kept_out))


def drawn_sample(script: Path) -> Path:
    """A sample that is a script draws its files, once, into the cache."""
    folder = cache_folder() / script.stem
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with written_aside(folder) as partial:
                runpy.run_path(str(script))["draw_into"](partial)
    return folder


def refuse_idle_reading_flags(task: Task, config: Config) -> None:
    """A flag such as --sheet shows that the user meant to give data. Don't train on the sample instead."""
    has_sample = (task.sample or "").startswith("sample:")
    has_data = {"train": config.train_data or not has_sample, "eval": config.eval_data}
    names = ("train_targets", *(flag.name for flag in fields(ReadingFlags)))
    for name in (
        name for name in names if getattr(config, name) is not None and name not in config.inherited
    ):
        roles = [role for role in has_data if name.startswith(role)] or list(has_data)
        if not any(has_data[role] for role in roles):
            raise UserError(f"--{name} says how to read data, but there is none: give --{roles[0]}_data too.")
