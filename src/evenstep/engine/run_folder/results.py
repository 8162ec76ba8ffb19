"""What a finished job leaves behind: the model with its card, the predictions, the metrics and the report."""

import json
import platform
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep import __version__
from evenstep.config import Config
from evenstep.engine.data.splits import Split
from evenstep.engine.model.module import TaskModule
from evenstep.engine.reporting.card import model_card
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.report import write_report
from evenstep.engine.reporting.sharing import path_from, without_folders
from evenstep.engine.run_folder.log import finite_or_null
from evenstep.engine.run_folder.own_files import seal
from evenstep.engine.run_folder.predictions import write_predictions
from evenstep.lib import storage
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import extensions_of
from evenstep.lib.own_runs import keep_private
from evenstep.task import Task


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
                f"{file} is damaged ({error}). Delete it, and --resume writes it again."
            ) from error


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "accelerate", "transformers", "datasets")}
    return {"evenstep": __version__, "python": platform.python_version(), **libraries}


def local_base(task: Task) -> str | None:
    """The folder of the model that the task's adapters belong to, unless that is on the Hub."""
    base = extensions_of(task).base_model if extensions_of(task).saves_adapter else None
    return str(Path(base).absolute()) if base and Path(base).is_dir() else None


def save_model(
    folder: Path,
    final: Path,
    task: Task,
    config: Config,
    model: nn.Module,
    metrics: dict,
    summary: dict[str, Any],
) -> None:
    """Write the model as the new `folder`, which will be moved to `final`."""
    flags, unsaid = config.flat(lambda f: f.with_model), config.flat(lambda f: f.with_model is None)
    flags |= {name: value for name, value in config.options.items() if name in unsaid}
    notes = {"format": storage.FORMAT, "flags": without_folders(flags), "state": summary["state"]}
    notes["columns"] = summary["columns"]
    if extensions_of(task).saves_adapter:
        notes["base"] = summary["made_from"]["model"]
    folder.mkdir()
    task.save(model, folder)
    if (base := local_base(task)) and (file := folder / storage.ADAPTER_CONFIG).exists():
        place = {"base_model_name_or_path": path_from(final, Path(base))}
        storage.write_json(file, json.loads(file.read_bytes()) | place)
    companion = {"companion": summary["companion"]} if summary.get("companion") else {}
    notes |= {key: without_folders(record) for key, record in companion.items()}
    if base or notes["flags"] != flags or notes.get("companion") != companion.get("companion"):
        notes["run"] = storage.digest(summary["id"])
        keep_private(storage.as_json(notes), storage.as_json({"flags": flags, "base": base} | companion))
    storage.write_json(folder / storage.MODEL_NOTES, notes)
    for weights in folder.rglob("*.safetensors"):  # safetensors lets only their owner read them
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(folder / storage.MODEL_NOTES, weights)
    write_card(folder, task, config, metrics, summary)


def write_card(folder: Path, task: Task, config: Config, metrics: dict, summary: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    storage.write_whole(folder / "README.md", model_card(task, config, metrics, summary["data"], versions()))


def merge_adapters(folder: Path, staged: Path, task: Task, config: Config, summary: dict[str, Any]) -> None:
    """From a finished run's model/, write a whole model into `staged`. Its adapters stay, as adapter/."""
    kept = folder / "adapter"
    if kept.exists() and not (kept / storage.MODEL_NOTES).exists():
        raise UserError(f"Merging keeps the adapters in {kept}, which holds something else. Rename that.")
    saved = type(task)(
        replace(config, model=str(folder / "model"), revision=None, precision="no", resumed={})
    )
    saved.state = summary["state"]
    torch.manual_seed(config.seed)  # for the base of a run from scratch
    model = saved.build_model()
    (staged / "adapter").mkdir()
    for file in filter(Path.is_file, (folder / "model").iterdir()):
        shutil.copy(file, staged / "adapter")
    save_model(staged / "model", folder / "model", task, config, model, Result.of(folder).metrics, summary)


def write_results(
    folder: Path, title: str, task: Task, config: Config, evaluation: Evaluation | None, log: list
) -> list[str]:
    """Returns the names of the files. Rows without labels give predictions only."""
    written, metrics = (write_predictions(folder, evaluation), evaluation.metrics) if evaluation else ([], {})
    for name, other in evaluation.others.items() if evaluation else ():
        written += write_predictions(folder, other, prefix=f"{name}_")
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
            config=without_folders(config.flat(lambda flag: log or flag.in_eval)),
            versions=versions(),
        )
    return ["metrics.json", *written, "report.html"]


def write_progress_report(folder: Path, title: str, config: Config, log: list, step: int) -> None:
    """report.html of a run that isn't finished: its curves, and the scores of its last evaluation."""
    last: dict = next((entry for entry in reversed(log) if "loss" not in entry), {})
    metrics = {name[5:]: value for name, value in last.items() if name[:5] == "eval_" and value is not None}
    status = f"The run is not finished. This is its state at step {step:,}"
    write_report(
        folder / "report.html",
        title=title,
        status=status + (f", with the scores of step {last['step']:,}." if metrics else "."),
        metrics=metrics,
        log=log,
        config=without_folders(config.flat()),
        versions=versions(),
    )
    seal(folder / "report.html")


def summary_of(module: TaskModule, config: Config, train: Split, held_out: Split | None) -> dict[str, Any]:
    """What run.json holds from the start."""
    task, extensions = module.task, extensions_of(module.task)
    state = task.state
    if extensions.is_pretrained:  # whose config holds the labels
        state = {key: value for key, value in state.items() if (key, value) not in train.surveyed.items()}
    others = (
        {f"{name} evaluation": one.fingerprint for name, one in held_out.others.items()} if held_out else {}
    )
    return {
        "format": storage.FORMAT,
        "finished": False,
        "steps": train.total_steps(config),
        "data": {"training": train.fingerprint, "evaluation": held_out and held_out.fingerprint} | others,
        "rules": config.rules.to_store(),
        "versions": versions(),
        "precision": config.precision,
        "model_commit": extensions.model_commit,
        "base": local_base(task),
        "companion": config.companion,
        "flags": storage.as_json(config.flat()),
        "columns": config.trained_on,
        "surveyed": train.surveyed,
        "state": state,
    }
