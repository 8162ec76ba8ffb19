"""Reading what a run wrote of itself: run.json, config.yaml and its progress. Damage gets a way on."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.storage import read_versioned, read_yaml, saved_steps

SUMMARY = {"finished": bool, "steps": int | None, "data": dict, "state": dict}
"""What run.json has held in every release."""


def read_summary(folder: Path) -> dict[str, Any]:
    """run.json; empty if the folder holds no run."""
    path = folder / "run.json"
    if not path.is_file() and not all((folder / name).is_file() for name in ("config.yaml", "log.jsonl")):
        return {}
    try:
        if not path.is_file():
            raise ValueError("it is missing")
        summary = read_versioned(path)
        if wrong := [key for key, kind in SUMMARY.items() if not isinstance(summary.get(key, ...), kind)]:
            raise ValueError(f"it lacks {listing(wrong)}")
        return summary
    except ValueError as error:
        copies = [
            folder / f"checkpoints/step-{step}/run.json" for step in saved_steps(folder / "checkpoints")
        ]
        ways = [f"Put a copy of {copy} in its place." for copy in copies if copy.is_file()]
        anew = f", which may begin from --model {folder / 'model'}" * (folder / "model").is_dir()
        ways.append(f"Restore it from a copy, or start a new run in another --output_dir{anew}.")
        raise UserError(f"{path} is damaged ({error}). {ways[0]}") from error


def read_run_config(folder: Path) -> dict[str, Any]:
    """The flags of the run in `folder`, with any that the user has edited; empty if it holds none."""
    path, summary = folder / "config.yaml", read_summary(folder)
    recorded = summary.get("flags", {})
    if not (summary and path.is_file()):
        return recorded
    try:
        flags = read_yaml(path)
        if lacking := [name for name in recorded or ("task", "ddp_timeout") if name not in flags]:
            raise UserError(f"{path} is cut short: it lacks {listing(lacking, 3)}.")
    except UserError as error:
        way_on = "run.json has the same flags" if recorded else "then give all of the run's flags again"
        raise UserError(f"{error}\nMend it, or delete it: {way_on}.") from error
    return flags


def stored_progress(checkpoint: Path) -> dict[str, Any]:
    """Without reading the tensors. Empty if it is damaged."""
    with suppress(OSError, ValueError, KeyError):
        return read_versioned(checkpoint / "state.json")["progress"]
    return {}


def newest_progress(folder: Path) -> dict[str, Any]:
    steps = saved_steps(folder / "checkpoints")
    return stored_progress(folder / f"checkpoints/step-{steps[0]}") if steps else {}
