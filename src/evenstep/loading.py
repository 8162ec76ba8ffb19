"""From global batches to this process's micro-batches, prepared ahead in loader workers."""

import logging
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from evenstep.data.batches import GlobalBatch
from evenstep.distributed.backend import machine_processes
from evenstep.distributed.gathering import from_everyone
from evenstep.distributed.process import obey_only_parent
from evenstep.errors import UserError
from evenstep.fast.host import usable_cores
from evenstep.planning import Cut, Planner
from evenstep.tasks.base import Batch, Data, Task

logger = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    batch: Batch
    is_real: Tensor
    """1 for each member, then 0 for each filler."""

    members: list[int]
    """Positions in the global batch."""

    tokens: int
    """Positions computed, padding included."""


@dataclass
class Request:
    """All that a worker needs to make one micro-batch."""

    cut: Cut
    examples: list[Data]
    ids: list[int]
    epoch: int | None
    tokens: int


@dataclass
class Collator(Dataset):
    task: Task

    def __getitem__(self, requests: list[Request]) -> list[MicroBatch] | UserError:
        try:
            return [self.micro_batch(request) for request in requests]
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def micro_batch(self, request: Request) -> MicroBatch:
        seed, cut, epoch = self.task.config.seed, request.cut, request.epoch
        augments = epoch is not None and type(self.task).load is not Task.load
        loaded = [
            self.task.load(data, np.random.default_rng([seed, epoch or 0, number]) if augments else None)
            for data, number in zip(request.examples, request.ids)
        ]
        # Filler is a copy of a real example, so that a task never has to tell the difference.
        batch = self.task.collate(loaded + loaded[-1:] * (cut.size - len(loaded)), cut.length)
        is_real = (torch.arange(cut.size) < len(cut.members)).float()
        return MicroBatch(batch, is_real, cut.members, self.task.packed_size(batch) or request.tokens)


class Loader:
    """It is not given to `accelerator.prepare`, which would shard it again and repeat rows."""

    def __init__(self, task: Task, planner: Planner, accelerator: Accelerator) -> None:
        self.collator, self.planner, self.accelerator = Collator(task), planner, accelerator
        # The same on all processes: it sets how far ahead they plan, and so with which measured speeds.
        self.workers = min(from_everyone(accelerator, choose_workers(task, accelerator)))

    def shares(
        self, batches: Iterable[GlobalBatch], speeds: Sequence[float] | None = None
    ) -> Generator[tuple[GlobalBatch, list[MicroBatch]], None, None]:
        """Each global batch, with this process's part of it."""
        waiting: deque[GlobalBatch] = deque()

        def plans() -> Iterator[list[Request]]:
            for batch in batches:
                waiting.append(batch)
                lengths = batch.examples.lengths.tolist()
                yield self.requests(batch, self.planner.plan(lengths, self.accelerator.process_index, speeds))

        loader = DataLoader(
            self.collator,
            sampler=plans(),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=self.workers,
            pin_memory=self.accelerator.device.type == "cuda",
            worker_init_fn=obey_only_parent,
            multiprocessing_context="fork" if self.workers and sys.platform == "linux" else None,
            generator=torch.Generator(),
        )
        for share in loader:
            yield waiting.popleft(), raise_if_error(share)

    def cut_finer(
        self, batch: GlobalBatch, share: list[MicroBatch], too_large: MicroBatch
    ) -> list[MicroBatch]:
        """The same examples in smaller micro-batches. The planner keeps the new limit."""
        self.planner.max_tokens = min(self.planner.max_tokens, too_large.tokens / 2)
        logger.warning(
            f"Process {self.accelerator.process_index} ran out of memory on {len(too_large.members)} "
            f"examples. It goes on with at most {self.planner.max_tokens:,.0f} tokens at once.",
            extra={"from_any_process": True},
        )
        members = [member for micro in share for member in micro.members]
        cuts = self.planner.cut(members, batch.examples.lengths.tolist())
        return raise_if_error(self.collator[self.requests(batch, cuts)])

    def requests(self, batch: GlobalBatch, cuts: list[Cut]) -> list[Request]:
        requests, lengths = [], batch.examples.lengths
        for cut in cuts:
            chosen = cut.members or [int(lengths.argmin())]
            tokens = cut.size * cut.length if cut.length else self.planner.tokens(lengths[chosen].tolist())
            examples = [batch.examples.data[index] for index in chosen]
            requests.append(Request(cut, examples, batch.ids[chosen].tolist(), batch.epoch, tokens))
        return requests


def choose_workers(task: Task, accelerator: Accelerator) -> int:
    if task.config.dataloader_num_workers is not None:
        return task.config.dataloader_num_workers
    if sys.platform != "linux":  # elsewhere a worker starts afresh, and imports everything again
        return 0
    if accelerator.device.type == "cpu":  # the cores are busy, so only decoding is worth a worker
        return int(type(task).load is not Task.load)
    return max(0, min(4, usable_cores() // machine_processes(accelerator) - 1))


def unchanged(share: Any) -> Any:
    return share


def raise_if_error(share: list[MicroBatch] | UserError) -> list[MicroBatch]:
    if isinstance(share, UserError):
        raise share
    return share
