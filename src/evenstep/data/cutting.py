"""The planner for a task and its model on a device: what may share a micro-batch, and in which shapes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from torch import nn

from evenstep.data import limits
from evenstep.data.global_batches import GlobalBatch, batches_by_length, global_batches
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.ladder import Ladder, Shape, choose_ladder, evenly
from evenstep.planning import Planner, micro_batch_overhead
from evenstep.tasks.base import Task

MAX_EVAL_EXAMPLES = 256
MAX_GENERATING_EXAMPLES = 64
BATCHES_TRIED, EXAMPLES_TRIED = 400, 30_000  # at most, to choose fixed shapes
PACKED_LENGTH = 2  # of a fixed shape's sequences, at most and on average, in longest examples


def make_planner(task: Task, model: nn.Module, split: Split, backend: Backend, training: bool) -> Planner:
    config, processes = task.config, backend.accelerator.num_processes
    device, most = next(model.parameters()).device.type, config.max_micro_batch_size or math.inf
    if not training:
        most = min(most, MAX_GENERATING_EXAMPLES if task.generates else MAX_EVAL_EXAMPLES)
    # A model's own loss is one number for a micro-batch, so it is exact only for one example. And where
    # shapes compile and padding is ruled out, one example at a time makes the fewest of them.
    compiles = (backend.fixed_shapes and device != "cpu") or (config.torch_compile and training)
    if task.model_aux_loss or (compiles and avoids_padding(task, training)):
        most = 1
    longest = max(int(split.examples.lengths.max(initial=1)), (split.stream and task.max_length) or 1)
    if device == "cpu":
        max_tokens = limits.tokens_on_a_cpu(task, longest, training)
    elif config.max_micro_batch_size:
        max_tokens = math.inf
    else:
        attended = longest * (PACKED_LENGTH if backend.fixed_shapes and task.packs and training else 1)
        max_tokens = limits.tokens_that_fit(model, attended, backend, training)
    planner = Planner(
        processes,
        overhead=micro_batch_overhead(device, *limits.count_weights(model)),
        max_examples=most,
        max_tokens=max_tokens,
        packed=task.packs and (training or not task.generates),
        lockstep=backend.lockstep,
        virtual_devices=virtual_devices(task, training),
    )
    if compiles and not avoids_padding(task, training):
        planner.ladder = make_ladder(planner, task, split, longest, training)
    return planner


def make_ladder(planner: Planner, task: Task, split: Split, longest: int, training: bool) -> Ladder:
    config, examples = task.config, split.examples
    if training:
        batches: Iterable[GlobalBatch] = global_batches(examples.with_targets(), config, 0)
        batches = islice(batches, min(BATCHES_TRIED, math.ceil(EXAMPLES_TRIED / config.batch_size)))
    else:
        batches = evaluation_batches(task, split, planner.processes)
        batches = batches[:: math.ceil(len(examples) / EXAMPLES_TRIED)]
    tried = [batch.examples.lengths.tolist() for batch in batches]
    devices = planner.virtual_devices or planner.processes
    share = math.ceil((config.batch_size if training else len(tried[0])) / devices)

    size = share if planner.virtual_devices else evenly(share, planner.max_examples)
    one_size = size if planner.virtual_devices else evenly(size, planner.max_tokens / longest)
    candidates = [Ladder(one_size, longest)]
    # Smaller sizes for longer examples take more filler, which BatchNorm and a coupled loss would see.
    if not (planner.virtual_devices or task.dependence.coupling or (training and task.dependence.batch_norm)):
        budgets = {min(planner.max_tokens, size * longest / 2**halvings) for halvings in range(7)}
        candidates += [Ladder(size, longest, budget) for budget in sorted(budgets)]
    if planner.packed and training:  # evaluation is sorted by length, which leaves little to gain
        sequences = math.ceil(one_size * examples.lengths.mean() / (PACKED_LENGTH * longest))
        candidates.append(Ladder(one_size, longest, sequences=sequences))

    def try_out(ladder: Ladder) -> list[list[Shape]]:
        trial = replace(planner, ladder=ladder, processes=devices)
        return [[cut.shape for cut in trial.plan(lengths, 0) if cut.shape] for lengths in tried]

    most_rungs = 2 if config.torch_compile else None if training else 3
    return choose_ladder(candidates, try_out, planner.overhead, most_rungs)


def evaluation_batches(task: Task, split: Split, processes: int) -> list[GlobalBatch]:
    """The examples of each gather. A loss that couples examples gets batches as large as in training."""
    size = task.config.batch_size if virtual_devices(task, training=False) else MAX_EVAL_EXAMPLES * processes
    return batches_by_length(split.examples, size)


def virtual_devices(task: Task, training: bool) -> int | None:
    """Dropout and BatchNorm rest in evaluation. Only a loss that couples examples needs a fixed cut there."""
    return task.config.virtual_devices if training or task.dependence.coupling else None


def avoids_padding(task: Task, training: bool) -> bool:
    """Micro-batches of one length have few rows, which would do BatchNorm more harm than padding does."""
    return task.dependence.padding and not (training and task.dependence.batch_norm)
