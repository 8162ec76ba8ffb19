"""Writes flags.md from the dataclasses of the flags:  make docs"""

from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from evenstep.cli.task_classes import BUILT_IN_TASKS, built_in_class, options_of
from evenstep.config import GROUPS, about

INTRODUCTION = """# Flags

<!-- Generated from src/evenstep/config.py and the tasks' Options by `make docs`. -->

A YAML file given with `--config` takes the same words as keys. A flag wins over the file, and the file over
what a run folder remembers. A switch takes no value, or `true` or `false`. A list takes spaces or commas.

`--resume` refuses a new value for a flag that affects *examples* or *training*, or *scores* if those choose
the best model. It also refuses other *rows* and a shorter *length*. `eval.py --help` lists its own flags.
"""


def section(title: str, group: Any) -> str:
    note = "" if group.__doc__.startswith(group.__name__) else f"{group.__doc__}\n\n"
    lines = [f"## {title}\n\n{note}| Flag | Default | Affects | Meaning |\n|---|---|---|---|"]
    for flag in fields(group):
        known, kinds = about(flag), (flag.type, *get_args(flag.type))
        choices = [f"`{word}`" for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        meaning = known.help.replace("|", "\\|") + (f" One of {', '.join(choices)}." if choices else "")
        default = "" if flag.default in (None, "") else f"`{str(flag.default).lower()}`"
        lines.append(f"| `--{flag.name}` | {default} | {known.affects} | {meaning} |")
    return "\n".join(lines) + "\n"


def flag_sections() -> list[str]:
    groups = {group.__name__.removesuffix("Flags"): group for group in GROUPS}
    groups |= {f"Options of {task}": options_of(built_in_class(task)) for task in BUILT_IN_TASKS}
    return [INTRODUCTION, *(section(title, group) for title, group in groups.items() if fields(group))]


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text("\n".join(flag_sections()))
