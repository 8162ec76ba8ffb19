"""Checkpoints: whole or absent, in one format for every backend and any number of processes.

`checkpoints/step-N/` holds the tensors, the outline of the named state, and `state.json` with the format
version, the progress and a checksum of every other file. The random state is derived from the step. It also
has a spare copy of run.json.
"""

import json
import logging
import pickle
import re
import shutil
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.engine.distributed.backend import Backend, saved_buffers
from evenstep.engine.distributed.gathering import from_everyone, on_each, on_main
from evenstep.engine.distributed.tensor_files import (
    all_finite,
    load_tensors,
    save_tensors,
    stored_tensors,
    unpickle,
)
from evenstep.engine.run_folder.named_state import (
    is_schedule,
    load_into,
    replace_leaves,
    take_apart,
    unwrapped,
)
from evenstep.engine.run_folder.progress import Progress
from evenstep.lib import migration, storage
from evenstep.lib.errors import Stopped, UserError, listing, save_failed
from evenstep.lib.storage import saved_steps
from evenstep.lib.stored_runs import stored_progress

logger = logging.getLogger(__name__)

OUTLINE = "named_state.pickle"
OUR_FILES = re.compile(rf"{OUTLINE}|(run|state)\.json|.*\.distcp|\..*")
"""A checkpoint in which the user has put anything else is not removed."""
UNLIKE_DEVICES_ROUNDING = 1e-4


@dataclass
class Checkpoints:
    folder: Path
    module: nn.Module
    named: dict[str, Any]
    backend: Backend

    def parts(self) -> dict[str, Any]:
        """The named state, and whatever was given to `accelerator.register_for_checkpointing`."""
        registered = {f"registered-{n}": p for n, p in enumerate(self.backend.accelerator._custom_objects)}
        return {name: unwrapped(part) for name, part in (self.named | registered).items()}

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, progress: Progress, summary: dict[str, Any], keep: int) -> None:
        accelerator, path = self.backend.accelerator, self.path(progress.step)
        partial, tensors = storage.partial_path(path), model_tensors(self.module)
        weights = [tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
        if not all(from_everyone(accelerator, all_finite(weights, self.backend))):
            raise Stopped(
                f"Error: the weights are no longer finite at step {progress.step}, and were not saved. "
                "Start a new run with a lower --learning_rate."
            )
        if unlike := unlike_replicas(self.module, self.backend):
            raise Stopped(
                f"Error: at step {progress.step} the processes hold different values of "
                f"{listing(unlike, 3)}, so the step was not saved. If you edited the loop, give all "
                "processes the same update: docs/editing.md has the rules. Otherwise a device or its "
                "backend is at fault."
            )
        outline, named_tensors = take_apart(self.parts(), self.module)
        scaler = accelerator.scaler.state_dict() if accelerator.scaler else None

        def write_tensors() -> dict[str, int]:
            with reporting_failure(partial):
                return save_tensors(tensors | named_tensors, partial, self.backend)

        def publish() -> None:
            with reporting_failure(partial):
                (partial / OUTLINE).write_bytes(pickle.dumps(outline))
                storage.write_json(partial / "run.json", summary)
                files = checksums(partial, known=ChainMap(*summed))
                state: dict = {"progress": asdict(progress), "scaler": scaler, "files": files}
                state |= {"checksum": checksum_of(state), "format": storage.FORMAT}
                storage.write_json(partial / "state.json", state)
                storage.publish(partial, path)
            self.prune(keep)

        summed = on_each(accelerator, write_tensors)
        on_main(accelerator, publish)

    def prune(self, keep: int) -> None:
        """Keep the newest, and the best that any of them names: the run may fall back to any of them."""
        steps = saved_steps(self.folder)
        kept = {*steps[:keep], *(stored_progress(self.path(step)).get("best_step") for step in steps[:keep])}
        for step in set(steps) - kept:
            if all(OUR_FILES.fullmatch(file.name) for file in self.path(step).iterdir()):
                storage.discard(self.path(step))

    def load_weights(self, step: int) -> None:
        load_tensors(fitting_tensors(self.module, self.path(step)), self.path(step), self.backend)

    def load(self, state: dict[str, Any], may_lack: bool) -> Progress:
        progress, accelerator = Progress(**state["progress"]), self.backend.accelerator
        path = self.path(progress.step)
        if not all(from_everyone(accelerator, path.is_dir())):
            raise UserError(f"Not every machine can see {path}. Put --output_dir on a shared file system.")
        self.load_weights(progress.step)
        self.load_named(progress.step, self.parts(), may_lack)
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        return progress

    def load_named(self, step: int, parts: dict[str, Any], may_lack: bool) -> None:
        stored, weights = stored_tensors(self.path(step)), dict(self.module.named_parameters())
        outline, (_, live) = read_outline(self.path(step), stored), take_apart(parts, self.module)
        tensors: dict[str, Tensor] = {}

        def allocate(path: str, leaf: Any) -> Any:
            """State that doesn't exist yet, as in a new optimizer, is sharded and placed like its weight."""
            if leaf is not ...:
                return leaf
            owner, like = weights.get(f"{path}/".split("/")[1]), live.get(path)
            like = owner if like is None and not path.endswith("/step") else like
            if like is not None and like.shape == stored[path].shape:
                tensors[path] = like if path in live else torch.zeros_like(like, dtype=stored[path].dtype)
            else:  # an optimizer moves its own state to the device
                device = self.backend.accelerator.device if owner is None else "cpu"
                tensors[path] = torch.zeros_like(stored[path], device=device)
            return tensors[path]

        states = {name: replace_leaves(outline[name], name, allocate) for name in parts if name in outline}
        if tensors:
            load_tensors(tensors, self.path(step), self.backend)
        for name, part in parts.items():
            if is_schedule(part) and states.get(name) is None:
                states[name] = step
            if name in states:
                load_into(part, states[name], self.module)
            elif may_lack:
                logger.warning(
                    f"{self.path(step)} has no `{name}`, which therefore starts from its initial value."
                )
            else:
                raise UserError(
                    f"{self.path(step)} has no `{name}`, which train.py now names in its `state`. Start a "
                    "new run or, to go on with a fresh one, delete `made_from` in the run's run.json."
                )


def model_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Tied weights come once and load in place, so they stay tied. Frozen ones come from --model."""
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    return {f"weights/{name}": tensor for name, tensor in (trained | saved_buffers(module)).items()}


def fitting_tensors(module: nn.Module, path: Path) -> dict[str, Tensor]:
    """The module's, which must be those that the checkpoint has."""
    tensors, stored = model_tensors(module), stored_tensors(path)
    theirs = {(name, tensor.shape) for name, tensor in stored.items() if name.startswith("weights/")}
    if unlike := sorted(name for name, _ in theirs ^ {(name, t.shape) for name, t in tensors.items()}):
        raise UserError(
            f"{path} doesn't fit the model, for one at {unlike[0].removeprefix('weights/')}. "
            "Restore the model and the task as they were, or start a new run."
        )
    return tensors


def read_outline(path: Path, stored: Iterable[str]) -> dict[str, Any]:
    if (path / OUTLINE).is_file():
        return unpickle((path / OUTLINE).read_bytes(), path / OUTLINE)
    return migration.missing_outline(stored)


def newest_whole(folder: Path) -> dict[str, Any] | None:
    """The state of the newest checkpoint that is whole. Damaged ones are moved aside, not deleted."""
    for leftover in folder.glob(".partial-*"):
        storage.remove(leftover)
    for step in saved_steps(folder):
        path = folder / f"step-{step}"
        try:
            return verified(path)
        except ValueError as damage:
            aside = storage.unused_path(folder, f"damaged-{{}}-{path.name}")
            logger.warning(f"The checkpoint {path} is damaged ({damage}). Moved it to {aside.name}.")
            path.rename(aside)
    return None


def verified(path: Path) -> dict[str, Any]:
    """A checkpoint's state. Raises ValueError if the checkpoint is damaged."""
    if not (path / "state.json").is_file():
        raise ValueError("state.json is missing")
    state = storage.read_versioned(path / "state.json")
    content = {key: value for key, value in state.items() if key not in ("format", "checksum")}
    if state.get("checksum") != checksum_of(content):
        raise ValueError("state.json has changed")
    found = checksums(path)
    for name, checksum in state["files"].items():
        if found.get(name) != checksum:
            raise ValueError(f"{name} {'has changed' if name in found else 'is missing'}")
    return state


def checksums(folder: Path, known: Mapping[str, int] = {}) -> dict[str, int]:
    files = sorted(filter(Path.is_file, folder.iterdir()))
    return {file.name: known[file.name] if file.name in known else storage.checksum(file) for file in files}


def checksum_of(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


@contextmanager
def reporting_failure(partial: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise save_failed(f"a checkpoint in {partial.parent}", error) from error


@torch.no_grad()
def unlike_replicas(module: nn.Module, backend: Backend) -> list[str]:
    """The trained weights whose checksums, a sum and a norm, differ between processes. All must call it."""
    if backend.sharded or backend.accelerator.num_processes == 1:
        return []
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    own = torch.stack([torch.stack([weight.sum(), weight.norm()]) for weight in weights.values()]).cpu()
    device = backend.describe(), torch.backends.cpu.get_cpu_capability()
    devices, checksums = zip(*from_everyone(backend.accelerator, (device, own.tolist())))
    # Devices of one kind agree to the bit. Others add up in another order, also when they clip.
    rounding = 0 if len(set(devices)) == 1 else UNLIKE_DEVICES_ROUNDING
    table = torch.tensor(checksums)
    differs = (table - table[0]).abs().amax(dim=(0, 2)) > rounding * table[0].abs().amax(dim=1)
    return [name for name, is_unlike in zip(weights, differs) if is_unlike]
