"""log.jsonl and the trackers. After a resume, both go on with no step doubled."""

import json
import math
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from evenstep import storage
from evenstep.config import Config
from evenstep.errors import UserError


def tracker_names(config: Config) -> list[str]:
    names = [name for name in config.report_to or ["tensorboard"] if name != "none"]
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"--report_to takes none, {', '.join(LOGGER_TYPE_TO_CLASS)}; not {name}.")
        if name not in map(str, get_available_trackers()):  # Accelerate would pass over it in silence
            raise UserError(f"{name} isn't installed. Run pip install {name}, or change --report_to.")
    return names


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN, and no tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def identity(entry: dict[str, Any]) -> tuple[Any, ...]:
    """The same for an entry that a resumed run logs again."""
    return entry["step"], *entry


def read_log(path: Path) -> list[dict[str, Any]]:
    entries = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            entries.append(json.loads(text))
        except ValueError:  # torn by a kill
            continue
    return entries


class Log:
    def __init__(
        self, folder: Path, run_id: str, step: int, config: Config, accelerator: Accelerator
    ) -> None:
        """What was logged after `step` is about to be done again, and is dropped."""
        path, self.accelerator, self.resumed_at = folder / "log.jsonl", accelerator, step
        earlier = read_log(path)
        self.entries = [entry for entry in earlier if entry["step"] <= step]
        storage.write_whole(path, "".join(json.dumps(entry) + "\n" for entry in self.entries))
        self.file = path.open("a", encoding="utf-8")

        # Weights & Biases goes on with its run. The other trackers start anew, and get the whole log.
        self.sent = set(map(identity, earlier))
        for events in folder.glob("trackers/*/events.out.tfevents.*"):
            events.unlink()
        accelerator.project_configuration.logging_dir = str(folder / "trackers")
        names = tracker_names(config)
        accelerator.log_with = filter_trackers(names, accelerator.logging_dir)
        project = ("wandb" in names and os.environ.get("WANDB_PROJECT")) or "evenstep"
        accelerator.init_trackers(project, init_kwargs={"wandb": {"id": run_id, "resume": "allow"}})
        for tracker in accelerator.trackers:
            if tracker.name != "tensorboard":
                tracker.store_init_configuration({name: str(value) for name, value in config.flat().items()})
        for entry in self.entries:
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

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        while self.accelerator.trackers:
            self.accelerator.trackers.pop().finish()
        self.file.close()
