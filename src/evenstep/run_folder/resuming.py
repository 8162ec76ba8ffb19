"""Whether a run folder may be continued with these settings and this data."""

import logging
import math
from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.errors import UserError

logger = logging.getLogger(__name__)


def differences(config: Config, earlier: dict[str, Any]) -> list[str]:
    """The changed settings that would alter the result."""
    fixed = ("examples", "training", "scores") if config.keeps_best else ("examples", "training")
    now = config.flat(lambda flag: flag.affects in fixed)
    before = now | Config().flat() | earlier  # a flag that is newer than the run had its default
    now["task"], before["task"] = Path(now["task"]).name, Path(before["task"]).name
    if has_moved(before["model"], now["model"]):
        before["model"] = now["model"]
    changed = [name for name in now if before[name] != now[name]]
    return [f"--{name} was {before[name]!r} and is now {now[name]!r}" for name in changed]


def has_moved(before: str | None, now: str | None) -> bool:
    """Whether a model folder of the same name has taken the old one's place, as on another machine."""
    if not (before and now and Path(now).is_dir()):
        return False
    if Path(before).exists():
        return Path(before).samefile(now)
    return Path(before).is_absolute() and Path(before).name == Path(now).name


def compare_runs(config: Config, summary: dict, earlier: dict, earlier_summary: dict) -> str | None:
    """How the run grows, if it was made longer. Any other change to its result is refused."""
    changes = differences(config, earlier)
    read_anew = summary["rows_version"] != earlier_summary.get("rows_version", 1)
    by_digest = not (changes or read_anew)  # either would explain another digest
    for role, now in summary["data"].items():
        before = earlier_summary["data"][role]
        if now != before and (by_digest or (now or {}).get("rows") != (before or {}).get("rows")):
            changes.append(f"the {role} data has changed from {described(before)} to {described(now)}")
    lengths = [(summary["steps"] or math.inf, earlier_summary["steps"] or math.inf, "steps")]
    if config.streaming:
        lengths.append((config.num_train_epochs, earlier["num_train_epochs"], "epochs"))
    shorter = [f"the run had {old} {unit} and now has only {new}" for new, old, unit in lengths if new < old]
    if changes or shorter:
        raise UserError(
            f"Can't resume {config.output_dir}, since the result would not be that run's:\n  "
            + "\n  ".join(changes or shorter)
            + "\nRestore them, or start a new run with another --output_dir."
        )
    if read_anew:
        logger.warning(
            "The task reads its rows in another way than it did, so only their number is compared."
        )
    return next((f"{old} to {new} {unit}" for new, old, unit in lengths if new > old), None)


def described(data: dict[str, Any] | None) -> str:
    return f"{data['rows']:,} rows with digest {data['digest'][:8]}" if data else "none"
