"""Whether a run folder may be continued with these settings and this data."""

from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.errors import UserError


def differences(config: Config, earlier: dict[str, Any]) -> list[str]:
    """The changed settings that would alter the result."""
    fixed = ("examples", "training", "scores") if config.keeps_best else ("examples", "training")
    now = config.flat(lambda flag: flag.affects in fixed)
    before = now | Config().flat() | earlier  # a flag that is newer than the run had its default
    now["task"], before["task"] = Path(now["task"]).name, Path(before["task"]).name
    if has_moved(before["model"], now["model"]):
        before["model"] = now["model"]
    return [
        f"--{name} was {before[name]!r} and is now {now[name]!r}" for name in now if before[name] != now[name]
    ]


def has_moved(before: str | None, now: str | None) -> bool:
    """Whether a model folder of the same name has taken the old one's place, as on another machine."""
    if not (before and now and Path(now).is_dir()):
        return False
    if Path(before).exists():
        return Path(before).samefile(now)
    return Path(before).is_absolute() and Path(before).name == Path(now).name


def refuse_changes(
    config: Config, summary: dict[str, Any], earlier: dict[str, Any], earlier_summary: dict[str, Any]
) -> None:
    """A run may be made longer. Any other change to its result is refused."""
    changes = differences(config, earlier)
    for role, now in summary["data"].items():
        before = earlier_summary["data"][role]
        if now != before and (not changes or (now or {}).get("rows") != (before or {}).get("rows")):
            changes.append(
                f"the {role} data has changed: it was {described(before)} and is now {described(now)}"
            )
    changes = changes or [
        f"the run had {before} {unit} and now has only {now}"
        for now, before, unit in run_lengths(config, summary, earlier, earlier_summary)
        if now < before
    ]
    if changes:
        raise UserError(
            f"Can't resume {config.output_dir}, since the result would not be that run's:\n  "
            + "\n  ".join(changes)
            + "\nRestore them, or start a new run with another --output_dir."
        )


def run_lengths(
    config: Config, summary: dict[str, Any], earlier: dict[str, Any], earlier_summary: dict[str, Any]
) -> list[tuple[float, float, str]]:
    """The length now and before, in each unit that limits the run."""
    lengths = [(summary["steps"], earlier_summary["steps"], "steps")]
    if config.streaming:
        lengths.append((config.num_train_epochs, earlier["num_train_epochs"], "epochs"))
    return [(now or float("inf"), before or float("inf"), unit) for now, before, unit in lengths]


def described(data: dict[str, Any] | None) -> str:
    return f"{data['rows']:,} rows with digest {data['digest'][:8]}" if data else "absent"
