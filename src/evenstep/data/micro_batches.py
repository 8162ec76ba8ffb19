"""From global batches to this process's micro-batches, prepared ahead in loader workers."""

import copy
import logging
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from evenstep.data.global_batches import GlobalBatch
from evenstep.data.limits import make_planner
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone
from evenstep.distributed.process import local_processes, obey_only_parent
from evenstep.errors import UserError, is_out_of_memory
from evenstep.fast.host import usable_cores
from evenstep.planning import Cut
from evenstep.tasks.base import Data, Task

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    inputs: Any
    """What the task's `collate` made."""

    ids: list[int]
    """Each member's place in the data, then -1 for each filler."""

    members: list[int]
    """Positions in the global batch."""

    tokens: int
    """Positions computed, padding included."""

    syncs: bool
    """Whether the processes reduce their gradients in its backward pass."""

    @property
    def is_real(self) -> Tensor:
        return torch.tensor([float(number >= 0) for number in self.ids])


class TooLarge(Exception):
    """Memory ran out on the micro-batch that is its argument, and smaller ones may fit."""


@dataclass
class Share:
    """One process's part of a global batch."""

    global_batch: GlobalBatch
    micro_batches: list[MicroBatch]
    loader: "Loader"

    @property
    def tokens(self) -> list[int]:
        return [micro.tokens for micro in self.micro_batches]

    def fit_in_memory(self, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
        """Call `work`, and again with smaller micro-batches whenever `catching_oom` catches something."""
        while True:
            try:
                return work()
            except TooLarge as error:
                too_large = error.args[0]
            undo()
            self.micro_batches = self.loader.cut_finer(self, too_large)

    @contextmanager
    def catching_oom(self, micro: MicroBatch, *, in_all_reduce: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A process can't start over alone once it is in a collective. FSDP and XLA always are.
            backend = self.loader.backend
            in_collective = backend.lockstep or (in_all_reduce and backend.accelerator.num_processes > 1)
            if not is_out_of_memory(error) or in_collective or len(micro.members) <= 1:
                raise
            raise TooLarge(micro) from None


@dataclass
class Collator(Dataset):
    """Runs in a loader worker. It gets micro-batches whose `inputs` are still a list of examples."""

    task: Task

    def __getitem__(self, planned: list[MicroBatch]) -> list[MicroBatch] | UserError:
        try:
            return [self.collate(micro, *micro.inputs) for micro in planned]
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def collate(self, micro: MicroBatch, examples: list[tuple[Data, Any]], length: int | None) -> MicroBatch:
        loaded = [self.task.load(data, key and np.random.default_rng(key)) for data, key in examples]
        # Filler is a copy of a real example, so that a task never has to tell the difference.
        inputs = self.task.collate(loaded + loaded[-1:] * (len(micro.ids) - len(loaded)), length)
        return micro._replace(inputs=inputs, tokens=self.task.packed_size(inputs) or micro.tokens)


class Loader:
    """It is not given to `accelerator.prepare`, which would shard it again and repeat rows."""

    def __init__(
        self, task: Task, model: nn.Module, split: Split, backend: Backend, *, training: bool
    ) -> None:
        self.collator, self.backend, self.accelerator = Collator(task), backend, backend.accelerator
        self.planner = make_planner(task, model, split, backend, training)
        # The same on all processes: it sets how far ahead they plan, and so with which measured speeds.
        self.workers = min(from_everyone(self.accelerator, choose_workers(task, self.accelerator)))

    def shares(self, batches: Iterable[GlobalBatch], speeds: Sequence[float] | None = None) -> Generator:
        """This process's share of each global batch. Closing the generator ends the workers."""
        waiting: deque[GlobalBatch] = deque()

        def plans() -> Iterator[list[MicroBatch]]:
            for batch in batches:
                waiting.append(batch)
                lengths = batch.examples.lengths.tolist()
                yield self.fill(batch, self.planner.plan(lengths, self.accelerator.process_index, speeds))

        loader = DataLoader(
            self.collator,
            sampler=plans(),
            batch_size=None,
            collate_fn=copy.copy,  # the default would turn arrays into tensors
            num_workers=self.workers,
            pin_memory=self.accelerator.device.type == "cuda",
            worker_init_fn=obey_only_parent,
            multiprocessing_context="fork" if self.workers and sys.platform == "linux" else None,
            generator=torch.Generator(),
        )
        for micro_batches in loader:
            yield Share(waiting.popleft(), raise_if_error(micro_batches), self)

    def cut_finer(self, share: Share, too_large: MicroBatch) -> list[MicroBatch]:
        """The same examples in smaller micro-batches. The planner keeps the new limit."""
        self.planner.max_tokens = min(self.planner.max_tokens, too_large.tokens / 2)
        logger.warning(
            f"Process {self.accelerator.process_index} ran out of memory on {len(too_large.members)} "
            f"examples. It goes on with at most {self.planner.max_tokens:,.0f} tokens at once.",
            extra={"from_any_process": True},
        )
        members = [member for micro in share.micro_batches for member in micro.members]
        cuts = self.planner.cut(members, share.global_batch.examples.lengths.tolist())
        return raise_if_error(self.collator[self.fill(share.global_batch, cuts)])

    def fill(self, batch: GlobalBatch, cuts: list[Cut]) -> list[MicroBatch]:
        task, lengths, planned = self.collator.task, batch.examples.lengths, []
        augments = batch.epoch is not None and type(task).load is not Task.load
        for cut in cuts:
            chosen = cut.members or [int(lengths.argmin())]
            keys = [[task.config.seed, batch.epoch, int(n)] if augments else None for n in batch.ids[chosen]]
            examples = [(batch.examples.data[index], key) for index, key in zip(chosen, keys)]
            ids = batch.ids[cut.members].tolist() + [-1] * (cut.size - len(cut.members))
            tokens = cut.size * cut.length if cut.length else self.planner.tokens(lengths[chosen].tolist())
            syncs = cut is cuts[-1] or self.backend.sharded  # or FSDP would keep whole gradients
            planned.append(MicroBatch((examples, cut.length), ids, cut.members, tokens, syncs))
        return planned


def choose_workers(task: Task, accelerator: Accelerator) -> int:
    if task.config.dataloader_num_workers is not None:
        return task.config.dataloader_num_workers
    if sys.platform != "linux":  # elsewhere a worker starts afresh, and imports everything again
        return 0
    if accelerator.device.type == "cpu":  # the cores are busy, so only decoding is worth a worker
        return int(type(task).load is not Task.load)
    return max(0, min(4, usable_cores() // local_processes(accelerator.num_processes) - 1))


def raise_if_error(made: list[MicroBatch] | UserError) -> list[MicroBatch]:
    if isinstance(made, UserError):
        raise made
    return made
