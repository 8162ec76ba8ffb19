"""Checkpoints: whole or absent, in one format for every backend and any number of processes.

`checkpoints/step-N/` holds the tensors, by parameter name, and `state.json` with the format version, the
progress and a checksum of every other file. No random state is stored: it is derived from the step.
"""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evenstep import runs
from evenstep.distributed.backend import Backend, saved_buffers
from evenstep.distributed.gathering import from_everyone, on_each, on_main
from evenstep.distributed.tensor_files import all_finite, load_tensors, save_tensors, stored_shapes
from evenstep.errors import Stopped, UserError
from evenstep.progress import Progress

logger = logging.getLogger(__name__)


@dataclass
class Checkpoints:
    folder: Path
    module: nn.Module
    optimizer: Any
    backend: Backend

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def model_tensors(self) -> dict[str, Tensor]:
        """Tied weights come once and load in place, so they stay tied. Frozen ones come from --model."""
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        return {f"weights/{name}": tensor for name, tensor in (trained | saved_buffers(self.module)).items()}

    def save(self, progress: Progress, keep: int) -> None:
        accelerator, path = self.backend.accelerator, self.path(progress.step)
        partial, tensors = runs.partial_path(path), self.model_tensors()
        weights: dict[str, Tensor] = {
            name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)
        }
        if not all(from_everyone(accelerator, all_finite(weights, self.backend))):
            raise Stopped(
                f"Error: the weights are no longer finite at step {progress.step}, and were not saved. "
                "Start a new run with a lower --learning_rate."
            )
        for name, weight in self.module.named_parameters():
            tensors |= {
                f"optimizer/{name}/{slot}": kept
                for slot, kept in self.optimizer.state.get(weight, {}).items()
            }
        scaler = accelerator.scaler.state_dict() if accelerator.scaler else None

        def write_tensors() -> None:
            with reporting_failure(partial):
                save_tensors(tensors, partial, self.backend)

        def publish() -> None:
            with reporting_failure(partial):
                state = {"progress": asdict(progress), "scaler": scaler, "files": checksums(partial)}
                runs.write_json(
                    partial / "state.json", {"format": runs.FORMAT, "checksum": seal(state), **state}
                )
                runs.publish(partial, path)
            self.prune(keep)

        on_each(accelerator, write_tensors)
        on_main(accelerator, publish)

    def prune(self, keep: int) -> None:
        """Keep the newest, and the best that any of them names: the run may fall back to any of them."""
        steps = saved_steps(self.folder)
        kept = set(steps[:keep])
        for step in steps[:keep]:
            with suppress(OSError, ValueError, KeyError):
                kept.add(runs.read_versioned(self.path(step) / "state.json")["progress"]["best_step"])
        for step in set(steps) - kept:
            runs.discard(self.path(step))

    def load_weights(self, step: int) -> None:
        tensors, stored = self.model_tensors(), stored_shapes(self.path(step))
        names = {*tensors, *(name for name in stored if name.startswith("weights/"))}
        if unlike := sorted(n for n in names if n not in tensors or tensors[n].shape != stored.get(n)):
            raise UserError(
                f"{self.path(step)} doesn't fit the model, for one at {unlike[0].removeprefix('weights/')}. "
                "Restore the model and the task as they were, or start a new run."
            )
        load_tensors(tensors, self.path(step), self.backend)

    def load(self, state: dict[str, Any]) -> Progress:
        progress, accelerator = Progress(**state["progress"]), self.backend.accelerator
        path = self.path(progress.step)
        if not all(from_everyone(accelerator, path.is_dir())):
            raise UserError(f"Not every machine can see {path}. Put --output_dir on a shared file system.")
        self.load_weights(progress.step)

        # The optimizer is new and has no state to load into, so make it from what the checkpoint lists.
        optimizer, weights = self.optimizer.optimizer, dict(self.module.named_parameters())
        numbers = {
            id(w): n for n, w in enumerate(w for group in optimizer.param_groups for w in group["params"])
        }
        tensors: dict[str, Tensor] = {}
        slots: dict[int, dict[str, Tensor]] = {}
        for key, shape in stored_shapes(path).items():
            if found := re.fullmatch(r"optimizer/(.+)/(\w+)", key):
                weight = weights[found[1]]
                like_weight = found[2] != "step" and shape == weight.shape
                tensors[key] = torch.zeros_like(weight) if like_weight else torch.zeros(shape)
                slots.setdefault(numbers[id(weight)], {})[found[2]] = tensors[key]
        if tensors:
            load_tensors(tensors, path, self.backend)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        return progress


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in found if name), reverse=True)


def newest_whole(folder: Path) -> dict[str, Any] | None:
    """The state of the newest checkpoint that is whole. Damaged ones are moved aside, not deleted."""
    for leftover in folder.glob(".partial-*"):
        runs.remove(leftover)
    for step in saved_steps(folder):
        path = folder / f"step-{step}"
        try:
            return verified(path)
        except ValueError as damage:
            aside = next(p for n in count(1) if not (p := folder / f"damaged-{n}-{path.name}").exists())
            logger.warning(
                f"The checkpoint {path} is damaged ({damage}). Moved it to {aside.name}, and falling back."
            )
            path.rename(aside)
    return None


def verified(path: Path) -> dict[str, Any]:
    """A checkpoint's state. Raises ValueError if the checkpoint is damaged."""
    if not (path / "state.json").is_file():
        raise ValueError("state.json is missing")
    state = runs.read_versioned(path / "state.json")
    content = {key: value for key, value in state.items() if key not in ("format", "checksum")}
    if state.get("checksum") != seal(content):
        raise ValueError("state.json has changed")
    found = checksums(path)
    for name, checksum in state["files"].items():
        if found.get(name) != checksum:
            raise ValueError(f"{name} {'has changed' if name in found else 'is missing'}")
    return state


def checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.iterdir()):
        if path.is_file():
            sums[path.name] = 0
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def seal(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


@contextmanager
def reporting_failure(partial: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise Stopped(
            f"Error: saving a checkpoint in {partial.parent} failed: {error}. The last checkpoint is intact: "
            "mend the cause, such as a full disk, and run again with --resume."
        ) from error
