"""From the command line, a recipe, a stored run or keywords, to a Config."""

import glob
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from itertools import zip_longest
from pathlib import Path
from typing import Any

from evenstep.cli.parsing import Parser, Script, peek, to_words
from evenstep.cli.task_classes import (
    DEFAULT_TASK,
    infer_task,
    name_of,
    options_of,
    refuse_run_on_import,
    task_class,
)
from evenstep.cli.trainer_flags import Flags, carry_over, is_true, respell
from evenstep.config import PATH_FLAGS, SHARED_FLAGS, About, Config, ReadingFlags, about
from evenstep.lib import migration
from evenstep.lib.errors import UserError
from evenstep.lib.own_runs import code_named, not_asked_for, private_part, refuse_others_code
from evenstep.lib.process import clean_exit, is_in_a_pool, same_launch
from evenstep.lib.signals import restoring_signals, surviving_closed_output
from evenstep.lib.storage import as_file_name, read_model_notes, read_yaml
from evenstep.lib.stored_runs import read_run_config, read_summary, run_of


@contextmanager
def from_arguments(script: Script, argv: Sequence[Any] | None) -> Iterator[Config]:
    """For a job started from the command line. A mistake ends the process with one message."""
    with clean_exit():
        yield read_config(script, argv)


@contextmanager
def from_keywords(script: Script, flags: Flags) -> Iterator[Config]:
    """For a job started from Python. A mistake raises UserError."""
    # A pool, such as a TPU's, shows no error until all its processes end, and the others would wait for ever.
    with clean_exit() if is_in_a_pool() else nullcontext(), restoring_signals(), surviving_closed_output():
        kind = flags["task"] if isinstance(flags.get("task"), type) else None
        flags = without_unset(flags | ({"task": name_of(kind)} if kind else {}))
        yield make_config(script, flags, lambda parser: flags, kind)


def read_config(script: Script, argv: Iterable[Any] | None = None) -> Config:
    words = list(map(str, sys.argv[1:] if argv is None else argv))
    return make_config(script, peek(words), lambda parser: parser.read_words(words))


def make_config(
    script: Script, first: Flags, read_all: Callable[[Parser], Flags], kind: Any = None
) -> Config:
    """Flags win over the file, the file over what a run remembers, and that over the defaults.

    `first` has at least the flags that choose the task. The rest can be read once its options are known.
    """
    refuse_run_on_import()
    file = read_flags_file(home_path(first["config"]), first) if first.get("config") else {}
    first = without_unset(file) | first
    remembered = recall(script, first)
    task = choose_task(script, remembered | first)
    parser = Parser(script, kind := kind or (task_class(task) if task else None))
    own = parser.all_flags.keys() - SHARED_FLAGS.keys()

    # eval.py may be given a recipe or a run's config, and skips their training flags.
    skipped = (
        parser.all_flags.keys() - parser.usable.keys() | {"do_train"} - own if script == "eval" else set()
    )
    file = without_unset(migration.without_other_tasks_options(file, own))
    file = respell(script, {name: value for name, value in file.items() if name not in skipped}, own)
    given = parse_given(script, parser, file, respell(script, read_all(parser), own))
    kept = parse_remembered(script, parser, remembered, given)

    values: Flags = {"task": task} | kept | given
    options = {name: values.pop(name) for name in own & values.keys()}
    config = Config(**values, task_class=kind, inherited=frozenset(kept))
    config.trains, config.given = script == "train", frozenset(given)
    config.about_options = {name: about(parser.all_flags[name]) for name in own}
    try:
        config.options = vars(options_of(kind)(**options))
    except TypeError as error:
        raise UserError(f"The task needs a flag that wasn't given: {error}") from error
    return settled(script, config)


def without_unset(flags: Flags) -> Flags:
    return {str(name): value for name, value in flags.items() if value is not None}


def read_flags_file(path: Path, given: Flags) -> Flags:
    """A run's own config stands for the folder that it lies in now, which may be a copy."""
    flags = read_yaml(path)
    if path.name == "config.yaml" and path.with_name("run.json").is_file():
        refuse_others_code(path.parent, read_summary(path.parent), flags, given)
        flags["output_dir"] = str(path.parent)
    return flags


def choose_task(script: Script, flags: Flags) -> str:
    """Without --task, train.py has its default, and eval.py goes by the model."""
    if flags.get("task") or script == "train":
        return str(flags.get("task") or DEFAULT_TASK)
    if not (model := flags.get("model") or flags.get("model_name_or_path")):
        return ""
    revision, trusts = flags.get("revision"), is_true(flags.get("trust_remote_code"))
    return infer_task(Config(model=absolute(str(model)), revision=revision, trust_remote_code=trusts))


def parse_given(script: Script, parser: Parser, file: Flags, asked: Flags) -> Flags:
    """The values with their types, or one error for all flags that can't be used."""
    flags = {name: value for name, value in (file | asked).items() if name != "config"}
    given: Flags = {}
    faults: dict[str, tuple[str, Flags]] = {}
    for name, value in flags.items():
        if name in parser.usable:
            try:
                given[name] = parser.read_value(name, value)
            except UserError as error:
                faults[name] = str(error), {}
        elif name in parser.all_flags:
            faults[name] = f"--{name} is a flag of train.py, not of eval.py: leave it out.", {}
        else:
            advice, instead = carry_over(name, flags, parser.usable)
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
        f"  {same_launch(script, *to_words(corrected))}"
    )


def parse_remembered(script: Script, parser: Parser, remembered: Flags, given: Flags) -> Flags:
    """Without those that were given again, and those that made sense only beside one that was."""
    replaced = set(given) | ({"max_steps"} if "num_train_epochs" in given else set())
    if script == "eval" and "eval_data" in given:
        replaced |= {"eval_targets", "max_eval_samples", *(flag.name for flag in fields(ReadingFlags))}
    wanted = parser.usable.keys() - replaced
    kept = {name: value for name, value in remembered.items() if name in wanted}
    for name, value in kept.items():
        try:  # the user may have edited them
            if value not in (None, parser.all_flags[name].default) and not isinstance(value, list):
                kept[name] = parser.read_value(name, value)
        except UserError as error:
            raise UserError(f"The stored flags, as in config.yaml, have a fault. {error}") from error
    return kept


def recall(script: Script, flags: Flags) -> Flags:
    """What the run that is resumed, or the model that is evaluated, was made with."""
    if script == "train":
        resuming = is_true(flags.get("resume")) and flags.get("output_dir")
        return recall_run(home_path(flags["output_dir"]), flags) if resuming else {}
    if not (model := flags.get("model") or flags.get("model_name_or_path")):
        return {}
    model = absolute(str(model))
    if remembered := recall_run(run_of(model), flags):
        forgotten = {name for name, flag in SHARED_FLAGS.items() if flag.affects == "speed"}
        forgotten |= {"output_dir", "tokenizer_name", "load_in_4bit"}  # model/ has its tokenizer and its bits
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
    if config.load_in_4bit and config.from_scratch:
        raise UserError("--load_in_4bit is for pretrained weights, which stay frozen. Leave it out.")
    if config.streaming and config.max_train_samples:
        raise UserError(
            "--max_train_samples can't limit a stream. Give --max_steps, or leave out --streaming."
        )
    if config.eval_targets and not config.eval_data:
        raise UserError("--eval_targets needs --eval_data, the file with the matching inputs.")
    if config.virtual_devices and script == "train":
        refuse_other_splits(config, config.virtual_devices)
    if config.num_train_epochs is None:
        config.num_train_epochs = 1.0 if config.streaming else 3.0
    # Absolute, so that the run folder works from any directory.
    for name in PATH_FLAGS:
        if value := getattr(config, name):
            setattr(config, name, list(map(absolute, value)) if isinstance(value, list) else absolute(value))
    for name, value in config.options.items():
        if value and config.about_options[name].is_model:
            config.options[name] = absolute(value)
    separate_eval_sets(config)
    config.output_dir = config.output_dir and str(home_path(config.output_dir))
    if config.metrics:
        config.metrics = [with_absolute_file(m) if "/" in m or "." in m else m for m in config.metrics]
    config.task = with_absolute_file(config.task) if ":" in config.task else config.task
    return config


def separate_eval_sets(config: Config) -> None:
    """The config keeps the first one's flags, so that `eval_data` is always one path."""
    both: Any = config.eval_data, config.eval_targets
    paths, targets = (value if isinstance(value, list) else [value] for value in both)
    if config.eval_targets and len(targets) != len(paths):
        raise UserError(
            f"--eval_data names {len(paths)} and --eval_targets {len(targets)}. Give one for each."
        )
    if len(paths) == 1:
        return
    for number, (path, target) in enumerate(zip_longest(paths, targets)):
        if (name := stem_of(path) if number else "") in config.eval_sets:
            raise UserError(f"Two of --eval_data would both be scored as `{name}`. Rename one of them.")
        config.eval_sets[name] = {"eval_data": path, "eval_targets": target}
    config.eval_data, config.eval_targets = paths[0], targets[0]


def stem_of(path: str) -> str:
    """`test` for test.csv, test.csv.gz and test/*.csv."""
    names = (re.sub(r"(\.\w+)?\.(gz|bz2|xz|zst|zip)$|\.\w+$", "", part) for part in Path(path).parts[::-1])
    return next(filter(None, (as_file_name(name) for name in names)), "other")


def refuse_other_splits(config: Config, devices: int) -> None:
    size, most = math.ceil(config.batch_size / devices), config.max_micro_batch_size
    flag = f"--virtual_devices {devices}"
    flag += ", the default for this model," if "virtual_devices" in config.settled else ""
    if most and most < size:
        raise UserError(
            f"{flag} makes micro-batches of {size} examples, but --max_micro_batch_size is {most}. "
            f"Leave that out, or start a run with --virtual_devices {math.ceil(config.batch_size / most)}."
        )
    if config.balance == "speed":
        raise UserError(
            f"{flag} fixes how a step is split, so leave out --balance speed, which changes that."
        )


def absolute(value: str) -> str:
    if (path := home_path(value)).exists() or run_of(path) != path:  # a checkpoint may be gone by now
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
