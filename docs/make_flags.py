"""Writes flags.md from the config's dataclasses:  make docs"""

from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from evenstep.config import GROUPS, about

INTRODUCTION = """# Flags

<!-- Generated from src/evenstep/config.py by `make docs`. -->

A YAML file given with `--config` takes the same words as keys. A flag wins over the file, and the file over
what a run folder remembers. A switch takes no value, or `true` or `false`. A list takes spaces or commas.
"""


def flags_page() -> str:
    lines = [INTRODUCTION]
    for group in GROUPS:
        note = (
            ""
            if group.__doc__ is None or group.__doc__.startswith(group.__name__)
            else f"{group.__doc__}\n\n"
        )
        lines.append(
            f"## {group.__name__}\n\n{note}| Flag | Default | Also in `eval.py` | Meaning "
            "|\n|---|---|---|---|"
        )
        for flag in fields(group):
            kinds = (flag.type, *get_args(flag.type))
            choices = [
                f"`{word}`" for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)
            ]
            meaning = flag.metadata["help"].replace("|", "\\|") + (
                f" One of {', '.join(choices)}." * bool(choices)
            )
            default = "" if flag.default in (None, "") else f"`{str(flag.default).lower()}`"
            lines.append(f"| `--{flag.name}` | {default} | {'yes' * (about(flag).in_eval)} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(flags_page())
