"""Whether a run folder may be continued with these settings and this data."""

import math
from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.errors import UserError


def differences(config: Config, earlier: dict[str, Any]) -> list[str]:
    """The changed settings that would alter the result."""
    fixed = ("examples", "training", "scores") if config.keeps_best else ("examples", "training")
    now = config.flat(lambda flag: flag.affects in fixed)
    before = now | Config().flat() | earlier  # a flag that is newer than the run had its default
    for name in ("source_lang", "target_lang"):  # a run that is older than these may now need them
        before[name] = earlier.get(name, now[name])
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
    read_anew = is_read_anew(config, summary, earlier_summary)
    for role, now in summary["data"].items():
        before = earlier_summary["data"][role]
        is_explained = changes and (now or {}).get("rows") == (before or {}).get("rows")
        if now != before and not (read_anew or is_explained):
            changes.append(f"the {role} data has changed from {described(before)} to {described(now)}")
    lengths = [(summary["steps"] or math.inf, earlier_summary["steps"] or math.inf, "steps")]
    if config.streaming:
        lengths.append((config.num_train_epochs, earlier["num_train_epochs"], "epochs"))
    shorter = [f"the run had {old} {unit} and now has only {new}" for new, old, unit in lengths if new < old]
    if changes or (shorter and not (read_anew and summary["data"] != earlier_summary["data"])):
        raise UserError(
            f"Can't resume {config.output_dir}, since the result would not be that run's:\n  "
            + "\n  ".join(changes or shorter)
            + "\nRestore them, or start a new run with another --output_dir."
        )
    return next((f"{old} to {new} {unit}" for new, old, unit in lengths if new > old), None)


def is_read_anew(config: Config, summary: dict, earlier_summary: dict) -> bool:
    """Whether the same files may now give other rows. The first release read Excel's errors as texts."""
    has_sheets = any(".xls" in str(path).lower() for path in (config.train_data, config.eval_data))
    is_corrected = summary["rows_version"] != earlier_summary.get("rows_version", 1)
    return is_corrected or (has_sheets and config.resumes_first_release)


def describe_correction(summary: dict, earlier_summary: dict) -> str | None:
    if "surveyed" in earlier_summary and summary["rows_version"] == earlier_summary["rows_version"]:
        return None
    changes = [
        f" Its {role} data was {described(before)}, and is now {described(summary['data'][role])}."
        for role, before in earlier_summary["data"].items()
        if before != summary["data"][role]
    ]
    return (
        "Since this run began, some rules for reading and encoding rows were corrected. It goes on with the "
        f"corrected ones, and keeps its labels and its head.{''.join(changes)}"
    )


def described(data: dict[str, Any] | None) -> str:
    return f"{data['rows']:,} rows with digest {data['digest'][:8]}" if data else "none"
