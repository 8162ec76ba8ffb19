"""What a finished job leaves behind: the model with its card, the predictions, the metrics and the report."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn

from evenstep import __version__, runs
from evenstep.config import EVAL_FLAGS
from evenstep.data.source import Row
from evenstep.reporting.card import model_card
from evenstep.reporting.log import finite_or_null
from evenstep.reporting.report import write_report
from evenstep.tasks.base import Line, Task

FLAGS_KEPT_WITH_A_MODEL = ("task", "max_length", "label_separator", "prefix", "num_beams", "max_new_tokens")


@dataclass
class Evaluation:
    metrics: dict[str, float]
    """Empty if no row had a label."""

    lines: list[Line]
    rows: Sequence[Row]
    seconds: float = 0.0
    padded_tokens: int = 0
    """The positions that this process computed, padding included."""


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "accelerate", "transformers", "datasets")}
    return {"evenstep": __version__, "python": platform.python_version(), **libraries}


def save_model(
    folder: Path, task: Task, model: nn.Module, metrics: dict[str, float], data: dict[str, Any]
) -> None:
    flags = {name: getattr(task.config, name) for name in FLAGS_KEPT_WITH_A_MODEL} | task.config.options
    with runs.written_aside(folder) as partial:
        partial.mkdir()
        task.save(model, partial)
        notes = {"format": runs.FORMAT, "flags": flags, "state": task.state_to_save()}
        runs.write_json(partial / runs.MODEL_NOTES, notes)
        runs.write_whole(partial / "README.md", model_card(task, metrics, data, versions()))


def write_results(
    folder: Path, task: Task, evaluation: Evaluation | None, log: list[dict[str, Any]]
) -> list[str]:
    """Returns the names of the files. Rows without labels give predictions only."""
    written = []
    if evaluation:
        with (
            runs.written_aside(folder / "predictions.jsonl") as partial,
            partial.open("w", encoding="utf-8") as file,
        ):
            for line in evaluation.lines:
                file.write(json.dumps(finite_or_null(line)) + "\n")
        written.append("predictions.jsonl")
        if not evaluation.metrics:
            return written
    shown = evaluation or Evaluation({}, [], [])
    runs.write_json(folder / "metrics.json", finite_or_null(shown.metrics))
    with runs.written_aside(folder / "report.html") as partial:
        write_report(
            partial,
            title=folder.absolute().name,
            kind=task.report_kind if task.report_kind != "text" or task.generates else "other",
            metrics=shown.metrics,
            scored=shown.lines,
            describe=lambda index: task.describe(shown.rows[index]),
            log=log,
            config=task.config.flat() if log else task.config.flat(only=EVAL_FLAGS),
            versions=versions(),
        )
    return ["metrics.json", *written, "report.html"]
