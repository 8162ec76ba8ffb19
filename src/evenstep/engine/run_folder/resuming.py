"""Whether a run folder may be continued with these settings, this data and this code."""

import logging
import math
from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.engine.run_folder.fingerprints import compare_fingerprints
from evenstep.lib.errors import UserError, describe_rows
from evenstep.lib.storage import as_json

logger = logging.getLogger(__name__)

Summary = dict[str, Any]
"""What run.json holds."""

CHOOSING_THE_BEST = ("metric_for_best_model", "greater_is_better")
KEEPING_THE_BEST = ("load_best_model_at_end", "early_stopping_patience")


def differences(config: Config, earlier: dict[str, Any], fixed: tuple[str, ...]) -> dict[str, str]:
    """The changes, by flag, among the flags that affect what `fixed` names."""
    now = as_json(config.flat(lambda flag: flag.affects in fixed))
    before = now | Config().flat() | earlier  # a flag that was added since had its default
    now["task"], before["task"] = Path(config.task).name, Path(before["task"]).name
    for name, model in config.flat(lambda flag: flag.is_model).items():
        if has_moved(before.get(name), model):
            before[name] = model
    changed = (
        [name for name in now if before[name] != now[name] and name not in config.settled] if earlier else []
    )
    return {name: f"--{name} was {before[name]!r} and is now {now[name]!r}" for name in changed}


def has_moved(before: str | None, now: str | None) -> bool:
    """Whether a model folder of the same name has taken the old one's place, as on another machine."""
    if not (before and now and Path(now).is_dir()):
        return False
    if Path(before).exists():
        return Path(before).samefile(now)
    return Path(before).is_absolute() and Path(before).name == Path(now).name


def refuse_other_run(config: Config, now: Summary, earlier: Summary, progress: dict[str, Any]) -> None:
    """A run may be made longer, or ended where it stands. `progress` is that of its newest checkpoint."""
    fixed = ("examples", "training", "scores") if config.keeps_best else ("examples", "training")
    flags = differences(config, earlier["flags"], fixed)
    for name in CHOOSING_THE_BEST if progress.get("best_step") is None else ():  # no best step yet
        flags.pop(name, None)
    for name in KEEPING_THE_BEST if not config.keeps_best else ():  # the user now wants the last model
        flags.pop(name, None)
    if not (
        earlier["flags"].get("virtual_devices") or config.native_dropout
    ):  # no step depended on the split
        flags.pop("virtual_devices", None)
    if is_more_patient(config, earlier):
        del flags["early_stopping_patience"]
    changes = list(flags.values())
    for role, data in now["data"].items():
        before = earlier["data"].get(role)
        is_explained = flags and (data or {}).get("rows") == (before or {}).get("rows")
        if data != before and not is_explained:
            changes.append(
                f"the {role} data has changed from {describe_rows(before)} to {describe_rows(data)}"
            )
    advice, step = "Restore them, or start a new run with another --output_dir.", progress.get("step")
    if not changes and not (step and step == now["steps"]):
        sizes = lengths(config, now, earlier)
        changes = [f"the run had {a} {unit} and now has only {b}" for a, b, unit in sizes if b < a]
        if changes and step and not earlier["finished"]:
            advice += f" To end this one where it stands, give --max_steps {step}."
    if not changes and (before := earlier.get("made_from")):
        changes, named = compare_fingerprints(before, now["made_from"])
        advice += " To go on all the same, delete `made_from` in its run.json."
        if named and not changes:
            logger.warning(f"Since this run was last started, {'; and '.join(named)}.")
    if changes:
        heading = f"Can't resume {config.output_dir}, since the result would not be that run's:"
        raise UserError("\n  ".join([heading, *changes]) + f"\n{advice}")


def lengths(config: Config, now: Summary, earlier: Summary) -> list[tuple[float, float, str]]:
    """Each before, and now."""
    steps = earlier["steps"] or math.inf, now["steps"] or math.inf, "steps"
    epochs = earlier["flags"].get("num_train_epochs", 1), now["flags"]["num_train_epochs"], "epochs"
    return [steps, epochs] if config.streaming else [steps]


def growth(config: Config, now: Summary, earlier: Summary) -> str | None:
    return next((f"{a} to {b} {unit}" for a, b, unit in lengths(config, now, earlier) if b > a), None)


def is_more_patient(config: Config, earlier: Summary) -> bool:
    return (config.early_stopping_patience or 0) > (
        earlier["flags"].get("early_stopping_patience") or math.inf
    )
