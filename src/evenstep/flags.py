"""Flags from the command line, YAML or Python -> a Config. It imports nothing heavy, so --help is quick."""

import glob
import logging
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from evenstep.config import PATH_FLAGS, SHARED_FLAGS, About, Config, ReadingFlags, about
from evenstep.distributed.process import clean_exit, is_first, same_launch
from evenstep.errors import UserError
from evenstep.own_runs import code_named, not_asked_for, private_part, refuse_others_code
from evenstep.parsing import Parser, from_words, make_parser, parse_value, to_words
from evenstep.storage import read_model_notes, read_yaml
from evenstep.stored_runs import read_run_config, read_summary
from evenstep.task_files import refuse_run_on_import
from evenstep.tasks import (
    BUILT_IN_TASKS,
    DEFAULT_TASK,
    built_in_options,
    name_of,
    options_of,
    task_class,
)
from evenstep.trainer_flags import Flags, carry_over, is_true, respell

logger = logging.getLogger(__name__)

Script = Literal["train", "eval"]


@dataclass
class Request:
    """What was asked for, not yet parsed. Each set of flags wins over the next, and all over the defaults."""

    script: Script
    typed: bool
    """Whether `flags` are from a command line, and not keywords of `run`."""

    flags: Flags
    from_file: Flags
    remembered: Flags
    task: str


def check_flags(script: Script) -> None:
    """Answer --help and refuse a bad flag. The scripts call this before they import torch."""
    beside, installed = Path(sys.argv[0]).resolve().parent / "src/evenstep", Path(__file__).resolve().parent
    if beside.is_dir() and beside != installed and is_first():
        print(f"Warning: edits in {beside} do nothing, since {installed} is in use. Run: pip install -e .")
    with clean_exit():
        request = collect(script, from_words(sys.argv[1:]), typed=True)
        if request.task in ("", *BUILT_IN_TASKS):  # a user's file would import torch, and must run only once
            parse_flags(request, built_in_options(request.task))


def read_config(script: Script, argv: Sequence[Any] | None = None) -> Config:
    words = map(str, sys.argv[1:] if argv is None else argv)
    return resolve(collect(script, from_words(words), typed=True))


def read_keywords(script: Script, flags: Flags) -> Config:
    kind = flags["task"] if isinstance(flags.get("task"), type) else None
    return resolve(collect(script, flags | ({"task": name_of(kind)} if kind else {}), typed=False), kind)


def collect(script: Script, flags: Flags, *, typed: bool) -> Request:
    refuse_run_on_import()
    flags = without_unset(flags)
    from_file = read_flags_file(home_path(flags["config"]), flags) if flags.get("config") else {}
    remembered = recall(script, from_file | flags)
    task = (remembered | from_file | flags).get("task") or (DEFAULT_TASK if script == "train" else "")
    return Request(script, typed, flags, from_file, remembered, str(task))


def without_unset(flags: Flags) -> Flags:
    return {str(name): value for name, value in flags.items() if value is not None}


def read_flags_file(path: Path, given: Flags) -> Flags:
    """A run's own config stands for the folder that it lies in now, which may be a copy."""
    flags = without_unset(read_yaml(path))
    if path.name == "config.yaml" and path.with_name("run.json").is_file():
        refuse_others_code(path.parent, read_summary(path.parent), flags, given)
        flags["output_dir"] = str(path.parent)
    return flags


def resolve(request: Request, kind: Any = None) -> Config:
    kind = kind or (task_class(request.task) if request.task else None)
    config = parse_flags(request, options_of(kind))
    if not kind:
        from evenstep.tasks.shared.pretrained import infer_task

        config.task = infer_task(config)
    config.task_class = kind or task_class(config.task)
    options = options_of(config.task_class)
    own = config.task_flags.keys() & {flag.name for flag in fields(options)}
    try:
        config.options = vars(options(**{name: config.task_flags[name] for name in own}))
    except TypeError as error:
        raise UserError(f"The task needs a flag that wasn't given: {error}") from error
    for name in config.task_flags.keys() - dir(config):  # any task may read config.prefix and the like
        setattr(config, name, config.task_flags[name])
    return config


def parse_flags(request: Request, options: Any) -> Config:
    """`options` is the dataclass of the task's own flags."""
    script = request.script
    parser, flags = make_parser(script, request.task, options)
    if request.typed and "help" in request.flags:
        parser.parse_args(["--help"])
    known = {name: about(flag) for name, flag in flags.items()}
    usable = {name: flag for name, flag in known.items() if script == "train" or flag.in_eval}
    own = {flag.name for flag in fields(options)}
    # A recipe or a run's config may be given to eval.py, which passes over their training flags.
    passed_over = known.keys() - usable.keys() | {"do_train"} - own if script == "eval" else set()
    from_file = {name: value for name, value in request.from_file.items() if name not in passed_over}
    from_file, asked = respell(script, from_file, own), respell(script, request.flags, own)
    given = parse_all(request, parser, from_file, asked, usable)

    kept = {name: value for name, value in request.remembered.items() if name in usable and name not in given}
    forget_superseded(script, kept, given)
    defaults = {name: flag.default for name, flag in flags.items() if flag.default is not MISSING}
    for name, value in kept.items():
        try:  # the user may have edited them
            if value not in (None, defaults.get(name)) and not isinstance(value, list):
                kept[name] = parse_value(parser, name, value, usable[name], typed=False)
        except UserError as error:
            raise UserError(f"The stored flags, as in config.yaml, have a fault. {error}") from error
    values: dict[str, Any] = defaults | {"task": request.task} | kept | given
    shared = {name: values.pop(name) for name, flag in SHARED_FLAGS.items() if known[name] == flag}
    return settled(script, Config(**shared, task_flags=values, known=known, inherited=frozenset(kept)))


def parse_all(request: Request, parser: Parser, file: Flags, asked: Flags, usable: dict[str, About]) -> Flags:
    """The values with their types, or one error for all flags that can't be used."""
    flags = {name: value for name, value in (file | asked).items() if name != "config"}
    given: Flags = {}
    faults: dict[str, tuple[str, Flags]] = {}
    for name, value in flags.items():
        if name in usable:
            try:
                typed = request.typed and name in asked
                given[name] = parse_value(parser, name, value, usable[name], typed=typed)
            except UserError as error:
                faults[name] = str(error), {}
        elif name in SHARED_FLAGS:
            faults[name] = f"--{name} is a flag of train.py, not of eval.py: leave it out.", {}
        else:
            advice, instead = carry_over(name, flags, usable)
            faults[name] = f"--{name}: {advice}", instead
    if not faults:
        return given
    command = flags if faults.keys() & file.keys() else asked  # a file with a fault is spelled out
    corrected = {name: value for name, value in command.items() if name not in faults}
    for _, instead in faults.values():
        corrected |= {name: value for name, value in instead.items() if name not in given}
    lines = "".join(f"  {advice}\n" for advice, _ in faults.values())
    raise UserError(
        f"Some flags can't be used.\n{lines}The corrected command:\n"
        f"  {same_launch(request.script, *to_words(corrected))}"
    )


def recall(script: Script, flags: Flags) -> Flags:
    """What the run that is resumed, or the model that is evaluated, was made with."""
    if script == "train":
        resuming = is_true(flags.get("resume")) and flags.get("output_dir")
        return recall_run(home_path(flags["output_dir"]), flags) if resuming else {}
    if not (model := flags.get("model") or flags.get("model_name_or_path")):
        return {}
    model = absolute(str(model))
    if remembered := recall_run(Path(model), flags):
        forgotten = {"output_dir", *(name for name, flag in SHARED_FLAGS.items() if flag.affects == "speed")}
        return {name: value for name, value in remembered.items() if name not in forgotten}
    notes = read_model_notes(model, flags.get("revision"))
    if own := private_part(notes):
        return own["flags"]
    remembered = {
        name: value
        for name, value in notes.get("flags", {}).items()
        if SHARED_FLAGS.get(name, About(with_model=True)).with_model
    }
    if "task" not in flags and (code := code_named(remembered)):
        raise not_asked_for(model, code)
    return remembered


def recall_run(folder: Path, given: Flags) -> Flags:
    stored = read_run_config(folder)
    refuse_others_code(folder, read_summary(folder), stored, given)
    return stored


def forget_superseded(script: Script, kept: Flags, given: Flags) -> None:
    """Drop remembered flags that only made sense beside one that is now replaced."""
    stale = []
    if "num_train_epochs" in given:
        stale.append("max_steps")
    if script == "eval" and "eval_data" in given:
        stale += ["eval_targets", *(flag.name for flag in fields(ReadingFlags))]
    for name in stale:
        kept.pop(name, None)


def settled(script: Script, config: Config) -> Config:
    """Refuse flags that contradict each other, and fill in those that depend on others."""
    if script == "eval" and not config.model:
        raise UserError("eval.py needs --model: a run folder, a model folder or a Hub name.")
    if config.resume and not config.output_dir:
        raise UserError("--resume needs --output_dir, to know which run to continue.")
    if config.max_steps == 0 or config.num_train_epochs == 0:
        raise UserError("--max_steps and --num_train_epochs must be above 0. To evaluate only, use eval.py.")
    if config.keeps_best and config.evaluates == "no":
        raise UserError("The best model is chosen by evaluating: set --eval_strategy to epoch or steps.")
    if config.streaming and (config.num_train_epochs or 1) % 1:
        raise UserError("A stream has no known length: give whole --num_train_epochs, or --max_steps.")
    if config.eval_targets and not config.eval_data:
        raise UserError("--eval_targets needs --eval_data, the file with the matching inputs.")
    if config.virtual_devices and script == "train":
        refuse_other_cuts(config, config.virtual_devices)
    if config.num_train_epochs is None:
        config.num_train_epochs = 1.0 if config.streaming else 3.0
    # Absolute, so that the run folder works from any directory.
    for name in PATH_FLAGS:
        if value := getattr(config, name):
            setattr(config, name, absolute(value))
    config.output_dir = config.output_dir and str(home_path(config.output_dir))
    if config.metrics:
        config.metrics = [with_absolute_file(m) if "/" in m or "." in m else m for m in config.metrics]
    config.task = with_absolute_file(config.task) if ":" in config.task else config.task
    return config


def refuse_other_cuts(config: Config, groups: int) -> None:
    size, most = math.ceil(config.batch_size / groups), config.max_micro_batch_size
    if most and most < size:
        raise UserError(
            f"--virtual_devices {groups} makes micro-batches of {size} examples, but --max_micro_batch_size "
            f"is {most}. Leave that out, or start a run with --virtual_devices "
            f"{math.ceil(config.batch_size / most)}."
        )
    if config.balance == "speed":
        raise UserError("--virtual_devices fixes the cut, which --balance speed would change. Leave one out.")


def schedule_settings(config: Config, steps: int | None) -> tuple[str, int]:
    """The kind of schedule, and its steps of warm-up. `steps` is None for a stream of unknown length."""
    kind, warmup = config.lr_scheduler_type, config.warmup_steps
    if steps is None and kind in ("linear", "cosine", "polynomial"):
        logger.warning(f"A {kind} schedule needs --max_steps on a stream, so the learning rate won't decay.")
        kind = "constant_with_warmup"
    if 0 < warmup < 1 and steps is None:
        raise UserError("--warmup_steps as a fraction needs --max_steps on a stream. Give a number of steps.")
    if kind == "constant" and warmup:
        logger.warning("The constant schedule ignores --warmup_steps; constant_with_warmup doesn't.")
    if kind == "polynomial" and config.learning_rate <= 1e-7:
        raise UserError("The polynomial schedule ends at 1e-7, so --learning_rate must be above that.")
    return kind, math.ceil(warmup * (steps or 0)) if warmup < 1 else int(warmup)


def absolute(value: str) -> str:
    if (path := home_path(value)).exists():
        return str(path.absolute())
    is_glob = any(mark in value for mark in "*?") and "://" not in value
    return str(glob.escape(str(Path.cwd())) / path) if is_glob else value


def home_path(value: Any) -> Path:
    """No shell expands the ~ of `--flag=~/x`, or of a YAML file."""
    return Path(os.path.expanduser(str(value)))  # noqa: PTH111 (Path's own fails on an unknown ~name)


def with_absolute_file(value: str) -> str:
    """Of `file` or `file:name`."""
    file, colon, name = value.rpartition(":")
    return absolute(file) + colon + name if colon and name.isidentifier() else absolute(value)
