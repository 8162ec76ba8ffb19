"""Runs from before run.json held their flags, their labels and their fingerprints."""

from pathlib import Path
from typing import Any

from evenstep import storage
from evenstep.stored_runs import read_run_config, read_summary

NEVER_EDITED = (
    *("model/*.safetensors", f"model/{storage.MODEL_NOTES}", "model/adapter_config.json"),
    *("metrics.json", "predictions.jsonl", "report.html"),
)


def upgraded_summary(folder: Path) -> dict[str, Any]:
    """run.json in today's form. Of the run's other files, there is no telling whether they were edited."""
    summary = read_summary(folder)
    if not summary or {"flags", "written"} <= summary.keys():
        return summary
    ours = (file for pattern in NEVER_EDITED for file in folder.glob(pattern))
    written = {file.relative_to(folder).as_posix(): storage.checksum(file) for file in ours}
    return {"flags": read_run_config(folder), "written": written} | summary


def upgraded_progress(progress: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    was_last = summary["finished"] or progress["step"] == summary["steps"]
    return {"awaits_evaluation": was_last and not progress["stopped_early"]} | progress


def is_read_anew(summary: dict[str, Any], rows_version: int) -> bool:
    """Whether the same files may now give other rows. The first release read Excel's errors as texts."""
    has_sheets = any(
        ".xls" in str(summary["flags"].get(flag)).lower() for flag in ("train_data", "eval_data")
    )
    return summary.get("rows_version", 1) != rows_version or (has_sheets and "surveyed" not in summary)


def is_corrected(summary: dict[str, Any], rows_version: int) -> bool:
    return "surveyed" not in summary or summary.get("rows_version", 1) != rows_version
