"""From planned micro-batches to tensors, ahead of the loop where there are cores for loader workers."""

import copy
import multiprocessing
import pickle
import sys
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from evenstep.cli.task_classes import task_class
from evenstep.config import Config
from evenstep.engine.batching.parcels import Parcel
from evenstep.engine.randomness.generators import HostState
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import FastPaths, extensions_of, overrides
from evenstep.lib.host import usable_cores
from evenstep.lib.process import local_processes
from evenstep.lib.shapes import Shape
from evenstep.lib.signals import obey_only_parent
from evenstep.lib.source_code import TASK_MODULE
from evenstep.lib.tensors import seed_host
from evenstep.task import Data, Task

STUCK_WORKER = (
    "A loader worker made no batch within --ddp_timeout. Raise that, or set --dataloader_num_workers 0. The "
    "last checkpoint, if there is one, stands."
)


Planned = tuple[Data, list[int], bool]
"""An example, the key of its random numbers in `load`, and whether it is trained on."""


class MicroBatch(NamedTuple):
    inputs: Any
    """What the task's `collate` made."""

    ids: list[int]
    """Each member's place in the data, then -1 for each dummy example."""

    members: list[int]
    """Positions in the global batch."""

    tokens: int
    """Positions computed, padding included."""

    syncs: bool = False
    """Whether the processes reduce their gradients in its backward pass."""

    targets: Sequence[float] = ()
    """Each member's, where the task counts them only as it loads them."""

    loss_counts: Sequence[dict[str, float]] = ()
    collate_drew: bool = False
    """Whether `collate` drew random numbers, which then depend on who shares the micro-batch."""

    @property
    def virtual_device(self) -> int:
        """With virtual devices. Device i begins with example i."""
        return self.members[0] if self.members else 0

    @property
    def is_real(self) -> Tensor:
        return torch.from_numpy(np.array(self.ids) >= 0).float()


@dataclass
class Collator(Dataset):
    """Runs in a loader worker. It gets micro-batches whose `inputs` are still a list of examples."""

    task: Task
    fast_paths: FastPaths
    task_name: str
    """The value of --task."""
    native_dropout: bool = False
    loads_one_by_one: bool = False

    def ahead(self, plans: Iterable[list[MicroBatch]], workers: int, pin: bool, timeout: int) -> Generator:
        if not (workers or pin):
            yield from (raise_if_error(self[planned]) for planned in plans)
            return
        loader = DataLoader(
            self,
            sampler=plans,
            batch_size=None,
            collate_fn=Parcel if workers else copy.copy,  # the default would turn arrays into tensors
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=obey_only_parent,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),
            timeout=timeout if workers else 0,
        )
        others = set(multiprocessing.active_children())
        made = iter(loader)
        started = set(multiprocessing.active_children()) - others
        try:
            yield from map(raise_if_error, made)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
            raise UserError(STUCK_WORKER) from None
        finally:
            for worker in started:
                made._shutdown_workers()  # type: ignore[attr-defined]
                worker.kill()  # otherwise Python would wait for ever, at its exit, for one that is stuck

    def __reduce__(self) -> tuple:
        """On macOS and Windows a worker is a new process, and must import the task's file before the task."""
        from_file = type(self.task).__module__.startswith(TASK_MODULE)
        return unpickle_collator, (self.task_name if from_file else None, pickle.dumps(vars(self)))

    def __getitem__(self, planned: list[MicroBatch]) -> list[MicroBatch] | UserError:
        try:
            return [self.collate(micro, *micro.inputs) for micro in planned]
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        except StopIteration as error:
            raise RuntimeError("The task raised StopIteration, which is not the end of the data.") from error

    def in_one_go(self, micro: MicroBatch, examples: list[Planned]) -> MicroBatch | None:
        """With no seed for each example. So it is given up for good once it draws a random number."""
        if self.loads_one_by_one or not (fetch := extensions_of(self.task).unseeded_batch):
            return None
        data, host = [data for data, _, _ in examples], HostState()
        made = fetch(with_dummies(data, micro))
        if made and not host.has_changed():
            return micro._replace(inputs=made[0], targets=made[1][: len(data)])
        self.loads_one_by_one = True
        return None

    def collate(self, micro: MicroBatch, examples: list[Planned], shape: Shape | None) -> MicroBatch:
        if made := self.in_one_go(micro, examples):
            return made
        extensions, loads = extensions_of(self.task), overrides(self.task, "load")
        seeds_each = loads and not (self.native_dropout or extensions.seeds_its_loading)
        loaded: list[Data] = []
        for data, key, training in examples:
            if seeds_each or not loaded:  # for code that draws from the global generators
                seed_host(key)
            loaded.append(self.task.load(data, np.random.default_rng(key) if loads and training else None))
        if extensions.count_targets:
            micro = micro._replace(targets=list(map(extensions.count_targets, loaded)))
        if overrides(self.task, "loss_counts"):
            counts = [{name: float(n) for name, n in self.task.loss_counts(data).items()} for data in loaded]
            micro = micro._replace(loss_counts=counts)
        host = HostState() if overrides(self.task, "collate") else None
        inputs = self.task.collate(with_dummies(loaded, micro), shape.length if shape else None)
        micro = micro._replace(collate_drew=bool(host and host.has_changed()))
        inputs = self.fast_paths.complete(inputs, shape, len(micro.members) if shape else None)
        return micro._replace(inputs=inputs, tokens=self.fast_paths.packed_size(inputs) or micro.tokens)


def with_dummies(examples: list[Data], micro: MicroBatch) -> list[Data]:
    """A dummy example is a copy of a real one, so that a task never has to tell the difference."""
    return examples + examples[-1:] * (len(micro.ids) - len(examples))


def unpickle_collator(name: str | None, fields: bytes) -> Collator:
    if name:
        task_class(name)
    return Collator(**pickle.loads(fields))


def choose_workers(task: Task, config: Config, accelerator: Accelerator) -> int:
    if config.dataloader_num_workers is not None:
        return config.dataloader_num_workers
    if sys.platform != "linux":  # elsewhere a worker is a new process, and imports everything again
        return 0
    if accelerator.device.type == "cpu":  # the cores are busy, so only decoding is worth a worker
        return int(overrides(task, "load") and not extensions_of(task).loads_quickly)
    return max(0, min(4, usable_cores() // local_processes(accelerator.num_processes) - 1))


def raise_if_error(made: list[MicroBatch] | UserError) -> list[MicroBatch]:
    if isinstance(made, UserError):
        raise made
    return made
