"""From global batches to this process's micro-batches, and to smaller ones when memory runs out."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from evenstep.data.collating import Collator, MicroBatch, choose_workers, raise_if_error
from evenstep.data.cutting import avoids_padding, make_planner
from evenstep.data.examples import name_rows
from evenstep.data.global_batches import GlobalBatch
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone, gather_numbers
from evenstep.errors import UserError, is_out_of_memory
from evenstep.planning import Cut, Kinds
from evenstep.tasks.base import Task
from evenstep.tasks.shared.overriding import overrides

Result = TypeVar("Result")
logger = logging.getLogger(__name__)

GROUP_TOO_LARGE = (
    "Out of memory on a group of {} examples, which --virtual_devices doesn't allow to be split. Add "
    "--gradient_checkpointing, or start a new run with more --virtual_devices, and so smaller groups."
)


class TooLarge(Exception):
    """Memory ran out on the micro-batch that is its argument, and smaller ones may fit."""


@dataclass
class Share:
    """One process's part of a global batch."""

    global_batch: GlobalBatch
    micro_batches: list[MicroBatch]
    loader: "Loader"
    losses: list[tuple[list[int], Tensor]] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [micro.tokens for micro in self.micro_batches]

    def keep_losses(self, micro: MicroBatch, by_example: dict[str, Tensor]) -> None:
        """They stay on the device, unless `bad_rows` needs them."""
        self.losses += [(micro.members, loss.detach()) for loss in by_example.values()]

    def bad_rows(self, loss: float) -> str:
        """The rows that made the step's loss NaN or infinite, if it is. All processes must ask."""
        if math.isfinite(loss):
            return ""
        own = [pair for members, losses in self.losses for pair in zip(members, losses.cpu().tolist())]
        found = from_everyone(self.loader.accelerator, [m for m, value in own if not math.isfinite(value)])
        batch, task = self.global_batch, self.loader.collator.task
        rows, members = batch.rows or self.loader.rows, sorted(sum(found, []), key=batch.ids.__getitem__)
        return name_rows(task, rows, batch.examples.rows[members].tolist())

    def fit_in_memory(self, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
        """Call `work`, and again with smaller micro-batches whenever `catching_oom` catches something."""
        while True:
            try:
                return work()
            except TooLarge as error:
                too_large = error.args[0]
            undo()
            self.loader.lower_limit(too_large)
            self.micro_batches = self.loader.cut_again(self.global_batch, self.micro_batches)

    @contextmanager
    def catching_oom(self, micro: MicroBatch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and self.loader.planner.virtual_devices and len(micro.members) > 1:
                raise UserError(GROUP_TOO_LARGE.format(len(micro.members))) from error
            # A process can't start over alone once it is in a collective. FSDP and XLA always are.
            in_collective = micro.syncs or self.loader.backend.lockstep
            if not is_out_of_memory(error) or in_collective or len(micro.members) <= 1:
                raise
            raise TooLarge(micro) from None


class Loader:
    """It is not given to `accelerator.prepare`, which would shard it again and repeat rows."""

    def __init__(
        self, task: Task, model: nn.Module, split: Split, backend: Backend, *, training: bool
    ) -> None:
        self.collator, self.backend, self.accelerator = Collator(task), backend, backend.accelerator
        self.planner, self.rows = make_planner(task, model, split, backend, training), split.rows
        self.avoids_padding = avoids_padding(task, training)
        # The same on all processes: it sets how far ahead they plan, and so with which measured speeds.
        self.workers = min(from_everyone(self.accelerator, choose_workers(task, self.accelerator)))
        self.most_tokens = 0  # of any micro-batch that has run
        self.may_overlap = training and self.accelerator.num_processes > 1

    def shares(self, batches: Iterable[GlobalBatch], speeds: Sequence[float] | None = None) -> Generator:
        """This process's share of each global batch. Closing the generator ends the workers."""
        waiting: deque[tuple[GlobalBatch, float]] = deque()

        def plans() -> Iterator[list[MicroBatch]]:
            for batch in batches:
                waiting.append((batch, self.planner.max_tokens))
                yield self.fill(batch, self.plan(batch, self.accelerator.process_index, speeds))

        for micro_batches in self.collator.ahead(plans(), self.workers, self.backend.pins_memory):
            batch, limit = waiting.popleft()
            if limit > self.planner.max_tokens:  # planned ahead, before memory ran out
                micro_batches = self.cut_again(batch, micro_batches)
            share = Share(self.with_counts(batch, micro_batches), self.with_syncs(micro_batches), self)
            yield share
            self.most_tokens = max(self.most_tokens, *share.tokens)
            self.backend.release_cached_memory()

    def plan(self, batch: GlobalBatch, process: int, speeds: Sequence[float] | None = None) -> list[Cut]:
        return self.planner.plan(batch.examples.lengths.tolist(), process, speeds, self.kinds(batch))

    def kinds(self, batch: GlobalBatch) -> Kinds:
        """Where padding would change a result, only examples that need none may share a micro-batch."""
        return batch.examples.sizes() if self.avoids_padding else None

    def with_counts(self, batch: GlobalBatch, micro_batches: list[MicroBatch]) -> GlobalBatch:
        """Where only the process that loads an example can count its targets, it tells the others."""
        if not overrides(self.collator.task, "count_targets"):
            return batch
        own = dict.fromkeys(map(str, range(len(batch.ids))), 0.0)
        own |= {str(m): count for micro in micro_batches for m, count in zip(micro.members, micro.targets)}
        return replace(batch, counted=np.sum(list(gather_numbers(self.accelerator, own).values()), axis=1))

    def with_syncs(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Mark the backward passes that reduce the gradients as they go, which hides the time for that.

        Under FSDP all do, or it would keep whole gradients. Under DDP the last one does, if it is sure to
        fit, since it couldn't be run again. Otherwise train.py all-reduces after it.
        """
        if self.backend.sharded:
            return [micro._replace(syncs=True) for micro in micro_batches]
        *others, last = micro_batches
        syncs = self.may_overlap and last.tokens <= self.most_tokens and self.backend.has_memory_to_spare()
        return [*others, last._replace(syncs=syncs)]

    def lower_limit(self, too_large: MicroBatch) -> None:
        self.planner.max_tokens = min(self.planner.max_tokens, too_large.tokens) / 2
        self.may_overlap = False
        logger.warning(
            f"Process {self.accelerator.process_index} ran out of memory on {len(too_large.members)} "
            f"examples. It goes on with at most {self.planner.max_tokens:,.0f} tokens at once.",
            extra={"from_any_process": True},
        )

    def cut_again(self, batch: GlobalBatch, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """The same examples, within the limit as it is now."""
        members = [member for micro in micro_batches for member in micro.members]
        cuts = self.planner.cut(members, batch.examples.lengths.tolist(), self.kinds(batch))
        return raise_if_error(self.collator[self.fill(batch, cuts)])

    def fill(self, batch: GlobalBatch, cuts: list[Cut]) -> list[MicroBatch]:
        seed, lengths, planned = self.collator.task.config.seed, batch.examples.lengths, []
        for cut in cuts:
            chosen = cut.members or [int(lengths.argmin())]
            keys = [None if batch.epoch is None else [seed, batch.epoch, int(n)] for n in batch.ids[chosen]]
            examples = [(batch.examples.data[index], key) for index, key in zip(chosen, keys)]
            ids = batch.ids[cut.members].tolist() + [-1] * (cut.size - len(cut.members))
            tokens = cut.shape.tokens if cut.shape else self.planner.tokens(lengths[chosen].tolist())
            planned.append(MicroBatch((examples, cut.shape), ids, cut.members, tokens))
        return planned
