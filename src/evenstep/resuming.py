"""Whether a run folder may be continued with these settings and this data."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from evenstep.config import Config, Data, Optimizing
from evenstep.errors import UserError

logger = logging.getLogger(__name__)

# Data is compared by content and not by path, so that it may move. The length is compared in steps.
COMPARED_OTHERWISE = (
    "train_data",
    "eval_data",
    "train_targets",
    "eval_targets",
    "num_train_epochs",
    "max_steps",
)


def differences(config: Config, earlier: dict[str, Any]) -> list[str]:
    """The changed settings that would alter the result."""
    names = ["task", "model", "seed", "from_scratch", "prefix", *config.options]
    names += [flag.name for group in (Data, Optimizing) for flag in fields(group)]
    if config.keeps_best:
        names += ["eval_steps", "num_beams", "max_new_tokens"]
    now, before = config.flat(), Config().flat() | earlier  # a flag newer than the run had its default
    now["task"], before["task"] = Path(now["task"]).name, Path(before["task"]).name
    if has_moved(before["model"], now["model"]):
        before["model"] = now["model"]
    return [
        f"--{name} was {before[name]!r} and is now {now[name]!r}"
        for name in names
        if name not in COMPARED_OTHERWISE and before.get(name, now[name]) != now[name]
    ]


def has_moved(before: str | None, now: str | None) -> bool:
    """Whether a model folder of the same name has taken the old one's place, as on another machine."""
    if not (before and now and Path(now).is_dir()):
        return False
    if Path(before).exists():
        return Path(before).samefile(now)
    return Path(before).is_absolute() and Path(before).name == Path(now).name


def is_longer(
    config: Config, facts: dict[str, Any], earlier: dict[str, Any], earlier_facts: dict[str, Any]
) -> bool:
    """Whether the run was asked to go on for longer. Any other change to its result is refused."""
    changes = differences(config, earlier)
    for role, now in facts["data"].items():
        before = earlier_facts["data"][role]
        if now != before and (not changes or (now or {}).get("rows") != (before or {}).get("rows")):
            changes.append(
                f"the {role} data has changed: it was {described(before)} and is now {described(now)}"
            )
    lengths = [(facts["steps"], earlier_facts["steps"], "steps")]
    if config.streaming:
        lengths.append((config.num_train_epochs, earlier["num_train_epochs"], "epochs"))
    lengths = [(now or float("inf"), before or float("inf"), unit) for now, before, unit in lengths]
    if not changes:
        changes = [
            f"the run had {before} {unit} and now has only {now}"
            for now, before, unit in lengths
            if now < before
        ]
    if changes:
        raise UserError(
            f"Can't resume {config.output_dir}, since the result would not be that run's:\n  "
            + "\n  ".join(changes)
            + "\nRestore them, or start a new run with another --output_dir."
        )
    longer = [f"{before} to {now} {unit}" for now, before, unit in lengths if now > before]
    if longer:
        logger.warning(f"The run grows from {longer[0]}, so the learning-rate schedule is recomputed.")
    return bool(longer)


def described(data: dict[str, Any] | None) -> str:
    return f"{data['rows']:,} rows with digest {data['digest'][:8]}" if data else "absent"
