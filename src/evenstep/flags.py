"""The command line and YAML files -> a Config. Imports nothing heavy, so that --help is quick."""

import argparse
import difflib
import logging
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import jsonargparse

from evenstep.config import GROUPS, SHARED_FLAGS, About, Config, ReadingFlags, about
from evenstep.distributed.process import clean_exit, is_first
from evenstep.errors import UserError
from evenstep.storage import read_model_notes, read_run_config, read_yaml
from evenstep.tasks import BUILT_IN_TASKS, DEFAULT_TASK, options_of, task_class, task_options

logger = logging.getLogger(__name__)

Script = Literal["train", "eval"]

GLOBAL_BATCH = (
    "Set --batch_size to the examples in a step over all devices (per device x devices x accumulation). "
    "A step is split automatically; --max_micro_batch_size caps one forward pass."
)
TRAINER_FLAGS = {
    "per_device_train_batch_size": GLOBAL_BATCH,
    "gradient_accumulation_steps": GLOBAL_BATCH,
    "per_device_eval_batch_size": "Evaluation sizes its own batches; --max_micro_batch_size caps them.",
    "model_name_or_path": "Use --model.",
    "resume_from_checkpoint": "Use --resume, with the run's --output_dir.",
    "warmup_ratio": "Use --warmup_steps, which takes a fraction below 1.",
    "bf16": "Use --mixed_precision bf16.",
    "fp16": "Use --mixed_precision fp16.",
    "deepspeed": "DeepSpeed isn't supported. Use accelerate_configs/fsdp.yaml to shard a model.",
}


def check_flags(script: Script) -> None:
    """Answer --help and refuse a bad flag. The scripts call this before they import torch."""
    beside, installed = Path(sys.argv[0]).resolve().parent / "src/evenstep", Path(__file__).resolve().parent
    if beside.is_dir() and beside != installed and is_first():
        print(f"Warning: edits in {beside} do nothing, since {installed} is in use. Run: pip install -e .")
    with clean_exit():
        parse_flags(script, sys.argv[1:])


def read_config(script: Script, argv: Sequence[str] | None = None) -> Config:
    config = parse_flags(script, list(sys.argv[1:] if argv is None else argv))
    if not config.task:
        from evenstep.tasks.shared.pretrained import infer_task

        config.task = infer_task(config)
    options = options_of(task_class(config.task))
    own = config.task_flags.keys() & {flag.name for flag in fields(options)}
    try:
        config.options = vars(options(**{name: config.task_flags[name] for name in own}))
    except TypeError as error:
        raise UserError(f"The task needs a flag that wasn't given: {error}") from error
    for name in config.task_flags.keys() - dir(config):  # any task may read config.prefix and the like
        setattr(config, name, config.task_flags[name])
    return config


def parse_flags(script: Script, argv: list[str]) -> Config:
    """Flags win over --config, which wins over what a run folder remembers, which wins over the defaults."""
    early = peek(argv)
    from_file = read_yaml(Path(early.pop("config"))) if "config" in early else {}
    remembered = recall(script, from_file | early)
    task = (remembered | from_file | early).get("task") or (DEFAULT_TASK if script == "train" else "")

    parser, flags = make_parser(script, task)
    known = {name: about(flag) for name, flag in flags.items()}
    usable = [name for name, flag in known.items() if script == "train" or flag.in_eval]
    # A recipe or a run's config may be given to eval.py, which passes over their training flags.
    from_file = {name: value for name, value in from_file.items() if name in usable or name not in known}
    typed = [word[2:].split("=")[0] for word in argv if word.startswith("--")]
    refuse_unknown([*from_file, *typed], usable, known)
    given = parse_yaml_values(parser, from_file) | parser.parse_args(argv, defaults=False).as_dict()
    given = {name: checked(name, known[name], value) for name, value in given.items() if name != "config"}

    kept = {name: value for name, value in remembered.items() if name in usable and name not in given}
    forget_superseded(script, kept, given)
    defaults = {name: flag.default for name, flag in flags.items() if flag.default is not MISSING}
    values: dict[str, Any] = defaults | {"task": task} | kept | given
    shared = {name: values.pop(name) for name, flag in SHARED_FLAGS.items() if known[name] == flag}
    return settled(script, Config(**shared, task_flags=values, known=known, inherited=frozenset(kept)))


def peek(argv: list[str]) -> dict[str, Any]:
    """The flags that decide which other flags exist."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in ("config", "task", "model", "output_dir"):
        parser.add_argument(f"--{name}", nargs="?")
    parser.add_argument("--resume", nargs="?", const=True, type=lambda word: word.lower() in ("true", "yes"))
    found, _ = parser.parse_known_args(argv)
    return {name: value for name, value in vars(found).items() if value is not None}


def recall(script: Script, early: dict[str, Any]) -> dict[str, Any]:
    if script == "train":
        resuming = early.get("resume") and early.get("output_dir")
        return read_run_config(Path(str(early["output_dir"]))) if resuming else {}
    if not early.get("model"):
        return {}
    folder = Path(str(early["model"]))
    remembered = read_run_config(folder) or read_model_notes(str(folder)).get("flags", {})
    forgotten = {"output_dir", *(name for name, flag in SHARED_FLAGS.items() if flag.affects == "speed")}
    return {name: value for name, value in remembered.items() if name not in forgotten}


def forget_superseded(script: Script, kept: dict[str, Any], given: dict[str, Any]) -> None:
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
    if config.early_stopping_patience and not config.eval_steps:
        raise UserError("--early_stopping_patience counts evaluations: set --eval_steps too.")
    if config.load_best_model_at_end and not config.eval_steps:
        raise UserError("--load_best_model_at_end compares evaluations: set --eval_steps too.")
    if config.keeps_best and not (config.eval_data or config.eval_share):
        raise UserError("The best model is chosen by evaluating: give --eval_data, or raise --eval_share.")
    if config.streaming and (config.num_train_epochs or 1) % 1:
        raise UserError("A stream has no known length: give whole --num_train_epochs, or --max_steps.")
    if config.eval_targets and not config.eval_data:
        raise UserError("--eval_targets needs --eval_data, the file with the matching inputs.")
    if config.virtual_devices and script == "train":
        refuse_other_cuts(config, config.virtual_devices)
    if config.num_train_epochs is None:
        config.num_train_epochs = 1.0 if config.streaming else 3.0
    # Absolute, so that the run folder works from any directory.
    for name in ("model", "train_data", "eval_data", "train_targets", "eval_targets"):
        if value := getattr(config, name):
            setattr(config, name, absolute(value))
    if config.metrics:
        config.metrics = [absolute(name) if "/" in name or "." in name else name for name in config.metrics]
    file, colon, name = config.task.rpartition(":")
    config.task = absolute(file) + colon + name if colon else config.task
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
    path = Path(value).expanduser()
    is_local = path.exists() or (any(mark in value for mark in "*?") and "://" not in value)
    return str(path.absolute()) if is_local else value


class Help(jsonargparse.DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, "", argparse.SUPPRESS) and action.default is not False
        return f"{action.help} Default: %(default)s." if has_default else action.help or ""


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        first_lines = " ".join(line.strip() for line in message.splitlines()[:3])
        raise UserError(f"{first_lines.replace('Parser key ', 'Bad value for ')} (see --help)")


def make_parser(script: Script, task: str) -> tuple[Parser, dict[str, Field]]:
    """The parser, and the flags of both scripts. Of options with one name, the chosen task's wins."""
    tasks = [name + " (default)" * (name == DEFAULT_TASK) for name in BUILT_IN_TASKS]
    parser = Parser(
        prog=f"{script}.py",
        usage=f"accelerate launch {script}.py [--config FILE] [flags]",
        description="\n  ".join(["Built-in tasks:", *tasks]),
        formatter_class=Help,
    )
    parser.allow_abbrev = False
    parser.add_argument("--config", metavar="FILE", help="A YAML file whose keys are these flags.")
    groups = {group.__name__.removesuffix("Flags"): group for group in GROUPS}
    groups |= {f"Options of {name}": task_options(name) for name in (task, *BUILT_IN_TASKS) if name}
    own = {flag.name for flag in fields(task_options(task))} if task else set()
    flags: dict[str, Field] = {}
    for title, group in groups.items():
        section, hints = parser.add_argument_group(title), get_type_hints(group)
        for flag in fields(group):
            if group in GROUPS and flag.name in own:
                if about(flag).gives_way:
                    continue
                raise UserError(f"The task's option `{flag.name}` is already a flag of evenstep: rename it.")
            if flags.setdefault(flag.name, flag) is flag and (script == "train" or about(flag).in_eval):
                section.add_argument(f"--{flag.name}", **argument(flag, hints[flag.name]))
    return parser, flags


def argument(flag: Field, hint: Any) -> dict[str, Any]:
    """How jsonargparse should read one field."""
    if get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint):
        hint = next(arg for arg in get_args(hint) if arg is not NoneType)
    default = None if flag.default is MISSING else flag.default
    common = {"default": default, "help": about(flag).help.replace("%", "%%")}
    if hint is bool:
        return common | {"type": parse_bool, "nargs": "?", "const": True, "metavar": "BOOL"}
    if get_origin(hint) is list:
        (item,) = get_args(hint)
        return common | {"type": item if item in (int, float) else parse_text, "nargs": "+", "metavar": "X"}
    # As typed: read as YAML, a column named null or a prefix with a colon would stop being text.
    if hint is str:
        return common | {"type": parse_text, "metavar": "TEXT"}
    if get_origin(hint) is Literal:
        return common | {"type": parse_text, "choices": get_args(hint)}
    return common | {"type": hint} | ({"metavar": "N"} if hint in (int, float) else {})


def parse_bool(value: Any) -> bool:
    if str(value).lower() not in ("true", "yes", "false", "no"):
        raise TypeError(f"expected true or false, not {value}")
    return str(value).lower() in ("true", "yes")


def parse_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise TypeError(f"expected text, not {value}; put it in quotes")
    return "no" if value is False else str(value)  # YAML reads a bare `no` as false


def parse_yaml_values(parser: Parser, values: dict[str, Any]) -> dict[str, Any]:
    takes_many = {action.dest for action in parser._actions if action.nargs == "+"}
    values = {name: value for name, value in values.items() if value is not None}
    values |= {name: [values[name]] for name in takes_many & values.keys() if type(values[name]) is not list}
    return parser.parse_object(values, defaults=False).as_dict()


def checked(name: str, flag: About, value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = [word.strip() for word in value[0].strip("[]").split(",")]
    least, below, among = flag.least, flag.below, flag.among
    if least is not None and not least <= value < (below or math.inf):
        bounds = f"at least {least}" + (f" and below {below}" if below else "")
        raise UserError(f"--{name} must be {bounds}, not {value}.")
    if among and not set(value) <= set(among):
        raise UserError(f"--{name} takes {' and '.join(among)}, not {' '.join(value)}.")
    return value


def refuse_unknown(names: Iterable[str], known: Collection[str], everywhere: Collection[str]) -> None:
    for name in names:
        if name in known or name in ("help", "config"):
            continue
        if name in TRAINER_FLAGS:
            raise UserError(f"--{name} is not a flag here. {TRAINER_FLAGS[name]}")
        if name in everywhere:
            raise UserError(f"--{name} is a flag of train.py, not of eval.py: leave it out.")
        near = difflib.get_close_matches(str(name), known, n=1)
        advice = f"Did you mean --{near[0]}?" if near else "See --help."
        raise UserError(f"There is no flag --{name}. {advice}")
