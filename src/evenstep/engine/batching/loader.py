"""From global batches to this process's micro-batches, and to smaller ones when memory runs out."""

import gc
import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from evenstep.config import Config
from evenstep.engine.batching.collating import Collator, MicroBatch, choose_workers, raise_if_error
from evenstep.engine.batching.planner_setup import evaluation_batches, make_planner
from evenstep.engine.batching.planning import Kinds, Part
from evenstep.engine.data.examples import name_rows
from evenstep.engine.data.global_batches import GlobalBatch
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import from_everyone, gather_numbers
from evenstep.engine.model.module import TaskModule, all_reduce_gradients
from evenstep.engine.model.virtual_devices import for_unkeyed_draws
from evenstep.engine.randomness.draws import Draws
from evenstep.engine.randomness.generators import seed_from
from evenstep.engine.randomness.hashing import keys_for
from evenstep.engine.randomness.keying import Keying
from evenstep.lib.errors import UserError, is_out_of_memory
from evenstep.lib.extensions import extensions_of, overrides
from evenstep.lib.layers import remember_buffers

T = TypeVar("T")
logger = logging.getLogger(__name__)

TOO_LARGE_TO_SPLIT = (
    "Out of memory on the {} examples of one virtual device, which can't be split further. Add "
    "--gradient_checkpointing, or start a new run with more --virtual_devices."
)


ESCAPED = (
    "{} drew random numbers that the task didn't draw when it was tried at the start. They would depend on "
    "the number of devices. Add {}, which also works with --resume."
)


class SplitFiner(Exception):
    """The local batch must start over, within the planner's new limit."""


@dataclass
class LocalBatch:
    """One process's part of a global batch."""

    global_batch: GlobalBatch
    micro_batches: list[MicroBatch]
    loader: "Loader"
    step: int
    """The steps done before this one."""
    restore_buffers: Callable[[], None] = lambda: None
    """Puts BatchNorm's running statistics back to where they were before this step."""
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
        batch, task = self.global_batch, self.loader.module.task
        rows, members = (
            batch.rows or self.loader.split.rows,
            sorted(sum(found, []), key=batch.ids.__getitem__),
        )
        return name_rows(task, rows, batch.examples.rows[members].tolist())

    def fit_in_memory(self, work: Callable[[], T]) -> T:
        """Call `work`, and again with smaller micro-batches if `catching_oom` or `keyed` asks for them."""
        module = self.loader.module
        if self.loader.training:
            self.restore_buffers = remember_buffers(module.parts)
        while True:
            try:
                with self.loader.backend.cores_for_a_step() if self.loader.training else nullcontext():
                    return work()
            except SplitFiner:
                pass
            gc.collect()  # from Python 3.12 on, the error's traceback holds the activations in a cycle
            if self.loader.training:
                module.zero_grad()
                self.restore_buffers()
            self.micro_batches = self.loader.split_again(self.global_batch, self.micro_batches)

    def seed(self, *key: int) -> None:
        seed_from([self.loader.config.seed, *key], self.loader.backend.seed_device)

    def seeded_micro_batches(self) -> Iterator[MicroBatch]:
        """The global generators follow from --seed and the step, so a checkpoint needn't store them."""
        config = self.loader.config
        self.seed(self.step, self.loader.accelerator.process_index)
        for micro in self.micro_batches:
            if config.virtual_devices:  # each starts as if it had a real device to itself
                self.seed(self.step, micro.virtual_device)
                self.restore_buffers()
            yield micro

    @contextmanager
    def keyed(self, micro: MicroBatch) -> Iterator[None]:
        """Within it, an example's random numbers are the same in any micro-batch and on any device."""
        loader, config = self.loader, self.loader.config
        if config.native_dropout:
            yield
            return
        # Any other draw is exact only in a micro-batch that is the same on any hardware, with its own seed.
        is_fixed = loader.planner.virtual_devices or not (loader.training or len(micro.members) > 1)
        if is_fixed and not loader.training:
            self.seed(0, micro.ids[0] + 1, 0)
        draws = bool(loader.dependence.layout.axes)
        keys = keys_for(config.seed, self.step if loader.training else None, micro.ids) if draws else None
        with loader.keying.micro_batch(keys):
            yield
        if is_fixed or not (loader.keying.escaped or micro.collate_drew):
            return
        if loader.training:
            flag = f"--virtual_devices {for_unkeyed_draws(loader.module, config, loader.split)}"
            raise UserError(ESCAPED.format(f"Step {self.step + 1}", flag))
        if loader.backend.lockstep:
            raise UserError(ESCAPED.format("The evaluation", "--max_micro_batch_size 1"))
        logger.info("The task draws random numbers as it predicts, so it is given one example at a time.")
        loader.planner.max_tokens = 1
        raise SplitFiner

    def synchronize(self, model: nn.Module) -> None:
        """After the last backward pass, give all processes the same gradients and the same random state."""
        config = self.loader.config
        if not self.micro_batches[-1].syncs:
            all_reduce_gradients(model)
        if config.virtual_devices:  # device 0's BatchNorm statistics are kept, and the main process has them
            self.loader.backend.broadcast_buffers(self.loader.module)
        self.seed(self.step)

    def skip(self) -> None:
        """After a step whose gradient wasn't finite."""
        self.restore_buffers()
        self.loader.backend.skip_step()

    @contextmanager
    def catching_oom(self, micro: MicroBatch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and self.loader.planner.virtual_devices and len(micro.members) > 1:
                raise UserError(TOO_LARGE_TO_SPLIT.format(len(micro.members))) from error
            # A process can't retry alone in an all-reduce, nor under FSDP or XLA, where all run each pass.
            in_collective = micro.syncs or self.loader.backend.lockstep
            if not is_out_of_memory(error) or in_collective or len(micro.members) <= 1:
                raise
            self.loader.lower_limit(micro)
            raise SplitFiner from None


class Loader:
    """It is not given to `accelerator.prepare`, which would shard it again and repeat examples."""

    def __init__(
        self, module: TaskModule, config: Config, split: Split, backend: Backend, *, training: bool = True
    ) -> None:
        self.module, self.config, self.split, self.training = module, config, split, training
        self.backend, self.accelerator = backend, backend.accelerator
        self.collator = Collator(module.task, module.fast_paths, config.task, config.native_dropout)
        self.dependence = module.dependence[training]
        self.keying = Keying(Draws(self.dependence.layout), backend.random_state)
        self.planner = make_planner(module, config, split, backend, training)
        # The same on all processes: it sets how far ahead they plan, and so with which measured speeds.
        self.workers = min(
            from_everyone(self.accelerator, choose_workers(module.task, config, self.accelerator))
        )
        self.speeds: Sequence[float] | None = None  # of the processes, which a Monitor measures
        self.most_tokens = 0  # of any micro-batch that has run
        self.may_overlap = training and self.accelerator.num_processes > 1

    def evaluation_batches(self) -> Generator:
        """Every example once, the longest first."""
        processes = self.accelerator.num_processes
        return self.local_batches(evaluation_batches(self.module, self.config, self.split, processes))

    def local_batches(self, batches: Iterable[GlobalBatch], first_step: int = 0) -> Generator:
        """This process's part of each global batch. Closing the generator ends the workers."""
        waiting: deque[tuple[GlobalBatch, float]] = deque()

        def plans() -> Iterator[list[MicroBatch]]:
            for batch in batches:
                waiting.append((batch, self.planner.max_tokens))
                yield self.fill(batch, self.plan(batch, self.accelerator.process_index, self.speeds))

        ahead = self.collator.ahead(plans(), self.workers, self.backend.pins_memory, self.config.ddp_timeout)
        drawing = {site.module for site in self.dependence.layout.axes}
        with closing(ahead) as made, self.keying.following(self.module.model, drawing):
            for step, micro_batches in enumerate(made, first_step):
                batch, limit = waiting.popleft()
                if limit > self.planner.max_tokens:  # planned ahead, before memory ran out
                    micro_batches = self.split_again(batch, micro_batches)
                local = LocalBatch(
                    self.with_counts(batch, micro_batches), self.with_syncs(micro_batches), self, step
                )
                yield local
                self.most_tokens = max(self.most_tokens, *local.tokens)
                self.backend.release_cached_memory()

    def plan(self, batch: GlobalBatch, process: int, speeds: Sequence[float] | None = None) -> list[Part]:
        return self.planner.plan(batch.examples.lengths.tolist(), process, speeds, self.kinds(batch))

    def kinds(self, batch: GlobalBatch) -> Kinds:
        """Where padding would change a result, only examples that need none may share a micro-batch."""
        return batch.examples.sizes() if self.dependence.avoids_padding else None

    def with_counts(self, batch: GlobalBatch, micro_batches: list[MicroBatch]) -> GlobalBatch:
        """Where only the process that loads an example can count its terms, it tells the others."""
        if overrides(self.module.task, "loss_counts"):
            pairs = [pair for micro in micro_batches for pair in zip(micro.members, micro.loss_counts)]
            by_member = dict(sum(from_everyone(self.accelerator, pairs), []))
            batch = replace(batch, loss_counts=[by_member[member] for member in range(len(batch.ids))])
        if not extensions_of(self.module.task).count_targets:
            return batch
        own = dict.fromkeys(range(len(batch.ids)), 0.0)
        own |= {m: count for micro in micro_batches for m, count in zip(micro.members, micro.targets)}
        return replace(batch, counted=np.sum(gather_numbers(self.accelerator, own.values()).tolist(), axis=0))

    def with_syncs(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Mark the backward passes that reduce the gradients as they go, which hides the time for that.

        Under FSDP all do, to keep the gradients sharded. Under DDP the last one does, if it is sure to
        fit, since it couldn't be run again. Otherwise `synchronize` all-reduces after it.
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

    def split_again(self, batch: GlobalBatch, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """The same examples, within the limit as it is now."""
        members = [member for micro in micro_batches for member in micro.members]
        parts = self.planner.split(members, batch.examples.lengths.tolist(), self.kinds(batch))
        return raise_if_error(self.collator[self.fill(batch, parts)])

    def fill(self, batch: GlobalBatch, parts: list[Part]) -> list[MicroBatch]:
        seed, lengths, planned = self.config.seed, batch.examples.lengths, []
        for part in parts:
            chosen = part.members or [int(lengths.argmin())]
            keys = [[seed, batch.epoch or 0, number] for number in batch.ids[chosen].tolist()]
            data = batch.examples.take(np.array(chosen)).data
            examples = [(one, key, self.training) for one, key in zip(data, keys)]
            ids = batch.ids[part.members].tolist() + [-1] * (part.size - len(part.members))
            tokens = part.shape.tokens if part.shape else self.planner.tokens(lengths[chosen].tolist())
            planned.append(MicroBatch((examples, part.shape), ids, part.members, tokens))
        return planned
