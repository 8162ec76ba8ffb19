"""The fields of config.py and of a task's Options as a parser: --help, and each flag's typed value."""

import argparse
import gc
import math
import re
import sys
from dataclasses import MISSING, Field, fields
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import jsonargparse

from evenstep.cli.task_classes import BUILT_IN_TASKS, DEFAULT_TASK, options_of
from evenstep.cli.trainer_flags import Flags, is_true
from evenstep.config import GROUPS, about
from evenstep.lib.errors import UserError
from evenstep.lib.host import collecting_rarely
from evenstep.lib.process import clean_exit, is_first
from evenstep.lib.source_code import PACKAGE

Script = Literal["train", "eval"]

NUMBERS = (int, float)
CHOOSING_THE_TASK = (
    *("config", "task", "model", "model_name_or_path", "revision", "output_dir", "resume"),
    *("metrics", "trust_remote_code"),
)
"""These flags say which task is meant, and so which other flags there are. The last two consent to code."""


def answer_help(script: Script) -> None:
    """The scripts call this before they import torch. A task's own options can't be listed until then."""
    beside = Path(sys.argv[0]).resolve().parent / "src/evenstep"
    if beside.is_dir() and beside != PACKAGE.resolve() and is_first():
        print(f"Warning: edits in {beside} do nothing, since {PACKAGE} is in use. Run: pip install -e .")
    if sys.argv[1:] in (["--help"], ["-h"]):
        with clean_exit():
            Parser(script).parse_args(["--help"])


def import_quickly(name: str) -> None:
    """Out of the garbage collector's sight, which would otherwise take a fifth of the imports' time."""
    with collecting_rarely():
        import_module(name)
        gc.freeze()


def peek(words: list[str]) -> Flags:
    """The flags that choose the task, as text. jsonargparse can't parse only some flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in CHOOSING_THE_TASK:
        parser.add_argument(f"--{name}", nargs="*")
    return {name: as_typed(value) for name, value in vars(parser.parse_known_args(words)[0]).items()}


def as_typed(words: list[str]) -> Any:
    """True for a flag with no value; else its word, or the list of its words."""
    return words[0] if len(words) == 1 else words or True


def to_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        values = [] if value is True else list(map(str, value if isinstance(value, list) else [value]))
        joined = len(values) == 1 and values[0].startswith("-")  # otherwise it would be taken for a flag
        words += [f"--{name}={values[0]}"] if joined else [f"--{name}", *values]
    return words


class Help(jsonargparse.DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, "", argparse.SUPPRESS) and action.default is not False
        return f"{action.help} Default: %(default)s." if has_default else action.help or ""


class Parser(jsonargparse.ArgumentParser):
    def __init__(self, script: Script, kind: type | None = None) -> None:
        """The flags of one script, with the options of the task `kind`."""
        tasks = [f"{name} (default)" if name == DEFAULT_TASK else name for name in BUILT_IN_TASKS]
        super().__init__(
            prog=f"{script}.py",
            usage=f"accelerate launch {script}.py [--config FILE] [flags]",
            description="\n  ".join(["Built-in tasks (--task NAME --help adds its options):", *tasks]),
            formatter_class=Help,
        )
        self.allow_abbrev = False
        self.add_argument("--config", metavar="FILE", help="A YAML file whose keys are these flags.")
        groups = {group.__name__.removesuffix("Flags"): group for group in GROUPS}
        self.all_flags: dict[str, Field] = {}
        self.usable: dict[str, Any] = {}
        """The flags of this script, each with its type."""
        for title, group in (groups | {"The task's options": options_of(kind)}).items():
            section, hints = self.add_argument_group(title), get_type_hints(group)
            for flag in fields(group):
                if self.all_flags.setdefault(flag.name, flag) is not flag:
                    raise UserError(f"The task's option `{flag.name}` is already a flag: rename the option.")
                if script == "train" or about(flag).in_eval:
                    self.usable[flag.name] = hint = without_none(hints[flag.name])
                    section.add_argument(f"--{flag.name}", **argument(flag, hint))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        first_lines = " ".join(line.strip() for line in message.splitlines()[:3])
        raise UserError(f"{first_lines.replace('Parser key ', 'Bad value for ')} (see --help)")

    def read_words(self, words: list[str]) -> Flags:
        """A command line. Unknown flags come back as text, to be respelled or answered with advice."""
        named = [word[2:].partition("=")[0] for word in words if word.startswith("--")]
        named = [name for name in named if name and " " not in name]
        unknown = {name for name in named if f"--{name}" not in self._option_string_actions}
        keys = {name: f"unknown_{number}" for number, name in enumerate(unknown)}
        for name, key in keys.items():
            self.add_argument(f"--{name}", dest=key, nargs="*", help=argparse.SUPPRESS)
        parsed = self.parse_args(words, defaults=False).as_dict()
        flags = {name: as_typed(parsed[keys[name]]) if name in keys else parsed[name] for name in named}
        # A list's single word may hold commas, as a single text may in YAML.
        lists = [name for name in flags if get_origin(self.usable.get(name)) is list]
        lists += [name for name in flags if name in self.usable and about(self.all_flags[name]).several]
        return flags | {name: as_typed(flags[name] or ["--"]) for name in lists}  # argparse drops a --

    def read_value(self, name: str, value: Any) -> Any:
        """One flag's value, from any source: with its type, and within its bounds."""
        value, hint = value.tolist() if hasattr(value, "tolist") else value, self.usable[name]  # NumPy's
        if about(self.all_flags[name]).several:  # paths, which may hold commas
            values = list(map(str, value if isinstance(value, list | tuple) else [value]))
            return values if len(values) > 1 else values[0] if values else None
        if get_origin(hint) is list:
            value = list(value) if isinstance(value, list | tuple) else split_at_commas(value)
        value = self.parse_object({name: value}, defaults=False).as_dict()[name]
        kind, values = (get_args(hint)[0], value) if get_origin(hint) is list else (hint, [value])
        if kind in NUMBERS and not all(isinstance(one, NUMBERS) for one in values):
            raise UserError(f"--{name} takes {'a whole number' if kind is int else 'a number'}, not {value}.")
        flag, choices = about(self.all_flags[name]), get_args(hint) if get_origin(hint) is Literal else ()
        if flag.least is not None and not flag.least <= value < (flag.below or math.inf):
            bounds = f"at least {flag.least}" + (f" and below {flag.below}" if flag.below else "")
            raise UserError(f"--{name} must be {bounds}, not {value}.")
        if choices and value not in choices:
            raise UserError(f"--{name} takes one of {', '.join(map(str, choices))}, not {value}.")
        if flag.among and not set(value) <= set(flag.among):
            raise UserError(f"--{name} takes {' and '.join(flag.among)}, not {' '.join(value)}.")
        return value


def without_none(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint):
        return next(arg for arg in get_args(hint) if arg is not NoneType)
    return hint


def argument(flag: Field, hint: Any) -> dict[str, Any]:
    """How jsonargparse should read one field.

    A bad number or choice passes as text, so that `read_value` can name all faults of a command at once.
    """
    default = None if flag.default is MISSING else flag.default
    common = {"default": default, "help": about(flag).help.replace("%", "%%")}
    if hint is bool:
        return common | {"type": parse_bool, "nargs": "?", "const": True, "metavar": "BOOL"}
    if get_origin(hint) is list:
        (item,) = get_args(hint)
        return common | {"type": item | str if item in NUMBERS else parse_text, "nargs": "+", "metavar": "X"}
    # Text stays as typed. Read as YAML, a column named null or a prefix with a colon would change.
    if hint is str:
        return (
            common | {"type": parse_text, "metavar": "TEXT"} | ({"nargs": "+"} if about(flag).several else {})
        )
    if get_origin(hint) is Literal and isinstance(get_args(hint)[0], str):
        return common | {"type": parse_text, "metavar": "{" + ",".join(get_args(hint)) + "}"}
    return common | ({"type": hint | str, "metavar": "N"} if hint in NUMBERS else {"type": hint})


def parse_bool(value: Any) -> bool:
    if str(value).lower() not in ("true", "yes", "false", "no"):
        raise TypeError(f"expected true or false, not {value}")
    return is_true(value)


def parse_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise TypeError(f"expected text, not {value}; put it in quotes")
    return "no" if value is False else str(value)  # YAML reads a bare `no` as false


def split_at_commas(value: Any) -> list[Any]:
    """`a,b` and `[a, b]` are two items. `[deleted]` and `suppress_tokens=[5,6]` are one."""
    if not isinstance(value, str):
        return [value]
    value = re.sub(r"^\[([^][]*,[^][]*)\]$", r"\1", value)
    depths = accumulate((character == "[") - (character == "]") for character in value)
    marked = (
        "\0" if character == "," and not depth else character for character, depth in zip(value, depths)
    )
    return [item.strip() for item in "".join(marked).split("\0")]
