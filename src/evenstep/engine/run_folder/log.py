"""log.jsonl and the trackers. After a resume, both go on with no step doubled."""

import json
import logging
import math
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from evenstep.config import Config
from evenstep.engine.reporting.sharing import without_folders
from evenstep.lib import storage
from evenstep.lib.errors import UserError

logger = logging.getLogger(__name__)

MOST_SENT_AGAIN = 1000  # as many as TensorBoard shows
NAMED_BY = {"wandb": "name", "trackio": "name", "mlflow": "run_name"}
"""The argument by which a tracker takes a run's name. The others have it among the settings."""


def tracker_names(config: Config) -> list[str]:
    names = [name for name in config.report_to or ["tensorboard"] if name != "none"]
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"--report_to takes none, {', '.join(LOGGER_TYPE_TO_CLASS)}; not {name}.")
        if name not in map(str, get_available_trackers()):  # Accelerate would skip it in silence
            raise UserError(f"{name} isn't installed. Run pip install {name}, or change --report_to.")
    return names


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN, and no tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list):
        kinds = set(map(type, value))  # a long list of plain values isn't copied
        is_plain = kinds <= {str, int} or (kinds == {float} and math.isfinite(sum(value)))
        return value if is_plain else [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def identity(entry: dict[str, Any]) -> tuple[Any, ...]:
    """The same for an entry that a resumed run logs again."""
    return entry["step"], *entry


def read_log(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each entry with its line. Only the last line can have been torn by a kill."""
    lines = path.read_text("utf-8", errors="replace").split("\n") if path.exists() else []
    entries = list(map(entry_in, lines))
    if foreign := sum(bool(line.strip()) for line, entry in zip(lines[:-1], entries) if not entry):
        copy = shutil.copy(path, storage.unused_path(path.parent, "damaged-{}-log.jsonl"))
        logger.warning(f"{path} has {foreign:,} line(s) that are no entry. Only {copy} keeps them.")
    return [(line, entry) for line, entry in zip(lines, entries) if entry]


def entry_in(line: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict) and isinstance(entry.get("step"), int):
            return {sys.intern(key): value for key, value in entry.items()}  # shared by all the lines
    return None


def thinned(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Steps and evaluations at even distances. A tracker takes about a millisecond for each."""
    kinds = ([entry for entry in entries if ("loss" in entry) == is_step] for is_step in (True, False))
    kept = (entry for kind in kinds for entry in kind[:: 1 + len(kind) // MOST_SENT_AGAIN])
    return sorted(kept, key=lambda entry: entry["step"])


class Log:
    def __init__(
        self, folder: Path, run_id: str, step: int, config: Config, accelerator: Accelerator
    ) -> None:
        """What was logged after `step` is about to be done again, and is dropped."""
        path, self.accelerator, self.resumed_at = folder / "log.jsonl", accelerator, step
        earlier = read_log(path)
        self.entries = [entry for _, entry in earlier if entry["step"] <= step]
        storage.write_whole(path, "".join(f"{line}\n" for line, entry in earlier if entry["step"] <= step))
        self.file = path.open("a", encoding="utf-8")

        # Weights & Biases goes on with its run. The other trackers start a new run, and are sent the log.
        self.sent = {identity(entry) for _, entry in earlier}
        for events in folder.glob("trackers/*/events.out.tfevents.*"):
            events.unlink()
        accelerator.project_configuration.logging_dir = str(folder / "trackers")
        names = tracker_names(config)
        accelerator.log_with = filter_trackers(names, accelerator.logging_dir)
        project = ("wandb" in names and os.environ.get("WANDB_PROJECT")) or "evenstep"
        options = {name: {key: config.run_name} if config.run_name else {} for name, key in NAMED_BY.items()}
        options["wandb"] |= {"id": run_id, "resume": "allow"}
        accelerator.init_trackers(project, init_kwargs=options)
        self.settings = config.flat() | {"run_name": config.run_name or folder.absolute().name}
        for tracker in accelerator.trackers:
            if tracker.name != "tensorboard":
                tracker.store_init_configuration({name: str(value) for name, value in config.flat().items()})
        for entry in thinned(self.entries):
            self.track(entry)

    def write(self, entry: dict[str, Any]) -> None:
        if entry["step"] <= self.resumed_at and identity(entry) in self.sent:
            return  # a final evaluation, done again
        self.entries.append(finite_or_null(entry))
        self.file.write(json.dumps(self.entries[-1]) + "\n")
        self.file.flush()
        self.track(self.entries[-1])

    def track(self, entry: dict[str, Any]) -> None:
        values = {name: value for name, value in entry.items() if name != "step" and value is not None}
        for tracker in self.accelerator.trackers:
            if tracker.name != "wandb" or identity(entry) not in self.sent:
                tracker.log(values, step=entry["step"])

    def write_hparams(self, metrics: dict[str, float]) -> None:
        """For TensorBoard's table of runs. The other trackers have had the settings from the start."""
        settings = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in without_folders(self.settings).items()
            if value is not None
        }
        step, final = self.entries[-1]["step"] if self.entries else 0, finite_or_null(metrics)
        scores = {f"final/{name}": value for name, value in final.items() if isinstance(value, int | float)}
        for tracker in (tracker for tracker in self.accelerator.trackers if tracker.name == "tensorboard"):
            from torch.utils.tensorboard.summary import hparams

            # Not `add_hparams`, whose list of columns would hide the metrics that only some runs have.
            for summary in hparams(settings, scores)[1:]:
                tracker.writer.file_writer.add_summary(summary)
            tracker.log(scores, step=step)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        while self.accelerator.trackers:
            self.accelerator.trackers.pop().finish()
        self.file.close()
