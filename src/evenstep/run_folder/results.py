"""What a finished job leaves behind: the model with its card, the predictions, the metrics and the report."""

import copy
import json
import platform
import shutil
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep import __version__, storage
from evenstep.errors import UserError
from evenstep.own_runs import keep_private
from evenstep.reporting.card import model_card
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.report import write_report
from evenstep.reporting.sharing import path_from, without_folders
from evenstep.run_folder.log import finite_or_null
from evenstep.run_folder.predictions import write_predictions
from evenstep.tasks.base import Task


@dataclass(frozen=True)
class Result:
    """What `run` returns, on every process."""

    metrics: dict[str, Any]
    """As in metrics.json. Empty if no labelled row was evaluated."""

    folder: Path | None
    """None after --check, which writes nothing."""

    @staticmethod
    def of(folder: Path) -> "Result":
        file = folder / "metrics.json"
        try:
            return Result(json.loads(file.read_bytes()) if file.exists() else {}, folder.absolute())
        except ValueError as error:
            raise UserError(
                f"{file} is damaged ({error}). Delete it, and --resume writes it anew."
            ) from error


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "accelerate", "transformers", "datasets")}
    return {"evenstep": __version__, "python": platform.python_version(), **libraries}


def local_base(task: Task) -> str | None:
    """The folder of the model that the task's adapters belong to, unless that is on the Hub."""
    base = task.files.base if getattr(task, "saves_adapter", False) else None  # type: ignore[attr-defined]
    return str(Path(base).absolute()) if base and Path(base).is_dir() else None


def save_model(
    run: Path, staged: Path, task: Task, model: nn.Module, metrics: dict, summary: dict[str, Any]
) -> None:
    """Write `model/` into `staged`, from where it will be moved into `run`."""
    flags, unsaid = task.config.flat(lambda f: f.with_model), task.config.flat(lambda f: f.with_model is None)
    flags |= {name: value for name, value in task.config.options.items() if name in unsaid}
    notes = {"format": storage.FORMAT, "flags": without_folders(flags), "state": task.state_to_save()}
    notes["columns"] = summary["columns"]
    if getattr(task, "saves_adapter", False):
        notes["base"] = summary["made_from"]["model"]
    (folder := staged / "model").mkdir()
    task.save(model, folder)
    if (base := local_base(task)) and (file := folder / storage.ADAPTER_CONFIG).exists():
        place = {"base_model_name_or_path": path_from(run / "model", Path(base))}
        storage.write_json(file, json.loads(file.read_bytes()) | place)
    if base or notes["flags"] != flags:
        notes["run"] = storage.digest(summary["id"])
        keep_private(storage.as_json(notes), storage.as_json({"flags": flags, "base": base}))
    storage.write_json(folder / storage.MODEL_NOTES, notes)
    for weights in folder.rglob("*.safetensors"):  # safetensors lets only their owner read them
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(folder / storage.MODEL_NOTES, weights)
    storage.write_whole(folder / "README.md", model_card(task, metrics, summary["data"], versions()))


def merge_adapters(folder: Path, staged: Path, task: Task, summary: dict[str, Any]) -> None:
    """From a finished run's model/, write a whole model into `staged`. Its adapters stay, as adapter/."""
    kept = folder / "adapter"
    if kept.exists() and not (kept / storage.MODEL_NOTES).exists():
        raise UserError(f"Merging keeps the adapters in {kept}, which holds something else. Rename that.")
    saved = type(task)(copy.copy(task.config))
    saved.config.model, saved.config.revision, saved.state = str(folder / "model"), None, task.state_to_save()
    torch.manual_seed(task.config.seed)  # for the base of a run from scratch
    model = saved.build_model()
    (staged / "adapter").mkdir()
    for file in filter(Path.is_file, (folder / "model").iterdir()):
        shutil.copy(file, staged / "adapter")
    save_model(folder, staged, task, model, Result.of(folder).metrics, summary)


def write_results(
    folder: Path, title: str, task: Task, evaluation: Evaluation | None, log: list
) -> list[str]:
    """Returns the names of the files. Rows without labels give predictions only."""
    written, metrics = (write_predictions(folder, evaluation), evaluation.metrics) if evaluation else ([], {})
    if evaluation and not metrics:
        return written
    storage.write_json(folder / "metrics.json", finite_or_null(metrics))
    with storage.written_aside(folder / "report.html") as partial:
        write_report(
            partial,
            title=title,
            kind=task.report_kind if task.report_kind != "text" or task.generates else "other",
            metrics=metrics,
            scored=evaluation.predictions if evaluation else [],
            describe=lambda index: task.describe(evaluation.row_at(index)) if evaluation else "",
            log=log,
            config=without_folders(task.config.flat(lambda flag: log or flag.in_eval)),
            versions=versions(),
        )
    return ["metrics.json", *written, "report.html"]
