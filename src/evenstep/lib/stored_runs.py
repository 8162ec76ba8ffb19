"""Reading a run's run.json, config.yaml and progress, in today's format. Errors say how to recover."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.lib import migration
from evenstep.lib.errors import UserError, listing
from evenstep.lib.storage import read_versioned, read_yaml, saved_steps

SUMMARY = {"finished": bool, "steps": int | None, "data": dict, "state": dict, "flags": dict, "written": dict}
"""run.json is damaged if it lacks one of these."""


def read_summary(folder: Path) -> dict[str, Any]:
    """run.json; empty if the folder holds no run."""
    path = folder / "run.json"
    if not path.is_file() and not all((folder / name).is_file() for name in ("config.yaml", "log.jsonl")):
        return {}
    try:
        if not path.is_file():
            raise ValueError("it is missing")
        summary = migration.upgraded_summary(folder, read_versioned(path))
        if wrong := [key for key, kind in SUMMARY.items() if not isinstance(summary.get(key, ...), kind)]:
            raise ValueError(f"it lacks {listing(wrong)}")
        return summary
    except ValueError as error:
        copies = [
            folder / f"checkpoints/step-{step}/run.json" for step in saved_steps(folder / "checkpoints")
        ]
        ways = [f"Put a copy of {copy} in its place." for copy in copies if copy.is_file()]
        start = f", which may begin from --model {folder / 'model'}" if (folder / "model").is_dir() else ""
        ways.append(f"Restore it from a copy, or start a new run in another --output_dir{start}.")
        raise UserError(f"{path} is damaged ({error}). {ways[0]}") from error


def read_run_config(folder: Path) -> dict[str, Any]:
    """The flags of the run in `folder`, with any that the user has edited; empty if it holds none."""
    path, summary = folder / "config.yaml", read_summary(folder)
    recorded = summary.get("flags", {})
    if not (summary and path.is_file()):
        return recorded
    try:
        flags = migration.upgraded_config(read_yaml(path), summary)
        if lacking := [name for name in recorded if name not in flags]:
            raise UserError(f"{path} is incomplete: it lacks {listing(lacking, 3)}.")
    except UserError as error:
        raise UserError(f"{error}\nFix it, or delete it: run.json has the same flags.") from error
    return flags


def run_of(model: str | Path | None) -> Path:
    """The run that a checkpoint lies in. Any other path stays as it is."""
    path = Path(model or "")
    is_inside = path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file()
    return path.parent.parent if is_inside else path


def run_around(model: str | Path | None) -> Path:
    """As `run_of`, and also for a run's model/."""
    return (
        path.parent if (path := run_of(model)).name == "model" and not (path / "run.json").exists() else path
    )


def is_checkpoint(path: Path) -> bool:
    """It may have been copied out of its run."""
    return run_of(path) != path or all((path / name).is_file() for name in ("state.json", "run.json"))


def stands_for_checkpoint(model: str) -> bool:
    """An unfinished run stands for its newest one."""
    if is_checkpoint(path := Path(model)):
        return True
    return read_summary(path).get("finished") is False and bool(saved_steps(path / "checkpoints"))


def stored_progress(checkpoint: Path) -> dict[str, Any]:
    """Without reading the tensors. Empty if it is damaged."""
    with suppress(OSError, ValueError, KeyError):
        return read_versioned(checkpoint / "state.json")["progress"]
    return {}


def newest_progress(folder: Path) -> dict[str, Any]:
    steps = saved_steps(folder / "checkpoints")
    return stored_progress(folder / f"checkpoints/step-{steps[0]}") if steps else {}
