"""The fields of config.py as a parser: --help, and each flag's value with its type."""

import argparse
import math
from collections.abc import Iterable
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import jsonargparse

from evenstep.config import GROUPS, About, about
from evenstep.errors import UserError
from evenstep.tasks import BUILT_IN_TASKS, DEFAULT_TASK, built_in_options
from evenstep.trainer_flags import is_true


def from_words(argv: Iterable[str]) -> dict[str, Any]:
    """A command line by flag: True where it has no value, else its word, or the list of its words."""
    words: dict[str, list[str]] = {}
    name = None
    for word in argv:
        flag, equals, value = ("--help" if word == "-h" else word).partition("=")
        if flag.startswith("--") and " " not in flag:
            name = flag[2:]
            words[name] = [value] if equals else []
        elif name is None:
            raise UserError(f"`{word}` follows no flag. Flags are written as --name value: see --help.")
        else:
            words[name].append(word)
    return {name: value[0] if len(value) == 1 else value or True for name, value in words.items()}


def to_words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        values = [] if value is True else list(map(str, value if isinstance(value, list) else [value]))
        joined = len(values) == 1 and values[0].startswith("-")  # or it would be taken for a flag
        words += [f"--{name}={values[0]}"] if joined else [f"--{name}", *values]
    return words


class Help(jsonargparse.DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, "", argparse.SUPPRESS) and action.default is not False
        return f"{action.help} Default: %(default)s." if has_default else action.help or ""


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        first_lines = " ".join(line.strip() for line in message.splitlines()[:3])
        raise UserError(f"{first_lines.replace('Parser key ', 'Bad value for ')} (see --help)")


def make_parser(script: str, task: str, options: Any) -> tuple[Parser, dict[str, Field]]:
    """The parser, and the flags of both scripts. `options` are the chosen task's, which win a shared name."""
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
    groups |= {f"Options of {task}": options}
    groups |= {f"Options of {name}": built_in_options(name) for name in BUILT_IN_TASKS}
    own = {flag.name for flag in fields(options)}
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
    return is_true(value)


def parse_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise TypeError(f"expected text, not {value}; put it in quotes")
    return "no" if value is False else str(value)  # YAML reads a bare `no` as false


def parse_value(parser: Parser, name: str, value: Any, flag: About, *, typed: bool) -> Any:
    """`value` is from the command line if `typed`, and else from YAML or Python."""
    if typed:
        value = parser.parse_args(to_words({name: value}), defaults=False).as_dict()[name]
    else:
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's, from a sweep
        if any(action.dest == name and action.nargs == "+" for action in parser._actions):
            value = list(value) if isinstance(value, list | tuple) else [value]
        value = parser.parse_object({name: value}, defaults=False).as_dict()[name]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = [word.strip() for word in value[0].strip("[]").split(",")]
    least, below, among = flag.least, flag.below, flag.among
    if least is not None and not least <= value < (below or math.inf):
        bounds = f"at least {least}" + (f" and below {below}" if below else "")
        raise UserError(f"--{name} must be {bounds}, not {value}.")
    if among and not set(value) <= set(among):
        raise UserError(f"--{name} takes {' and '.join(among)}, not {' '.join(value)}.")
    return value
