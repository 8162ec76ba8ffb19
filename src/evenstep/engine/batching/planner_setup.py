"""The planner for a task and its model on a device: what may share a micro-batch, and in which shapes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from evenstep.config import Config
from evenstep.engine.batching import limits
from evenstep.engine.batching.buckets import Buckets, choose_buckets, evenly
from evenstep.engine.batching.planning import Planner, micro_batch_overhead
from evenstep.engine.data.global_batches import GlobalBatch, batches_by_length, global_batches
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.model.module import TaskModule
from evenstep.engine.model.virtual_devices import virtual_devices
from evenstep.engine.randomness.draws import ATTENTION
from evenstep.lib.extensions import CHUNKED_HEAD, extensions_of
from evenstep.lib.shapes import Shape

MAX_EVAL_EXAMPLES = 256
MAX_GENERATING_EXAMPLES = 64
BATCHES_TRIED, EXAMPLES_TRIED = 400, 30_000  # at most, to choose fixed shapes
PACKED_LENGTH = 2  # of a fixed shape's sequences, at most and on average, in longest examples


def make_planner(
    module: TaskModule, config: Config, split: Split, backend: Backend, training: bool
) -> Planner:
    processes, found = backend.accelerator.num_processes, module.dependence[training]
    device, most = next(module.parameters()).device.type, config.max_micro_batch_size or math.inf
    if not training:
        most = min(most, MAX_GENERATING_EXAMPLES if module.task.generates else MAX_EVAL_EXAMPLES)
    # A model's own loss is one number for a micro-batch, so it is exact only for one example. And where
    # shapes compile and padding is ruled out, one example at a time makes the fewest of them.
    compiles = (backend.fixed_shapes and device != "cpu") or (config.torch_compile and training)
    if extensions_of(module.task).model_aux_loss or (compiles and found.avoids_padding):
        most = 1
    longest = split.longest(module.task)
    if device == "cpu":
        max_tokens = limits.tokens_on_a_cpu(module, config, longest, training)
    elif config.max_micro_batch_size:
        max_tokens = math.inf
    else:
        max_tokens = limits.tokens_that_fit(
            module, config, backend, usage_of(module, split, backend, training)
        )
    sent = limits.bytes_sent(module, backend, training)
    planner = Planner(
        processes,
        overhead=micro_batch_overhead(device, *limits.count_weights(module), sent),
        max_examples=most,
        max_tokens=max_tokens,
        packed=module.fast_paths.packs and (training or not module.task.generates),
        lockstep=backend.lockstep,
        virtual_devices=virtual_devices(module, config, training),
    )
    if compiles and not found.padding:
        planner.buckets = make_buckets(planner, module, config, split, longest, training)
    return planner


def usage_of(module: TaskModule, split: Split, backend: Backend, training: bool) -> limits.Usage:
    paths, longest = module.fast_paths, split.longest(module.task)
    drops_scores = any(site.kind == ATTENTION for site in module.dependence[training].layout.axes)
    # A model that packs is known to use torch's attention. For another, only DDP can try it and see.
    is_fused = backend.accelerator.device.type == "cuda" and (paths.packs or not backend.lockstep)
    attended = longest * (PACKED_LENGTH if paths.packs and training else 1)
    return limits.Usage(
        training,
        pairs=0 if is_fused and not drops_scores else attended,
        in_16_bits=backend.precision != "no",
        recomputes=module.recomputes,
        chunks_logits=paths.uses(CHUNKED_HEAD),
        padding=longest / split.examples.lengths.mean() if paths.packs and backend.sharded else 1,
    )


def make_buckets(
    planner: Planner, module: TaskModule, config: Config, split: Split, longest: int, training: bool
) -> Buckets:
    examples = split.examples
    if training:
        batches: Iterable[GlobalBatch] = global_batches(examples.with_targets(), config, 0)
        batches = islice(batches, min(BATCHES_TRIED, math.ceil(EXAMPLES_TRIED / config.batch_size)))
    else:
        batches = evaluation_batches(module, config, split, planner.processes)
        batches = batches[:: math.ceil(len(examples) / EXAMPLES_TRIED)]
    tried = [batch.examples.lengths.tolist() for batch in batches]
    devices = planner.virtual_devices or planner.processes
    local = math.ceil((config.batch_size if training else len(tried[0])) / devices)

    size = local if planner.virtual_devices else evenly(local, planner.max_examples)
    decodes = module.task.generates and not training
    held = (longest + config.max_new_tokens) * config.num_beams if decodes else longest  # in a static cache
    one_size = size if planner.virtual_devices else evenly(size, planner.max_tokens / held)
    if decodes:  # each shape would compile its own decoding too
        return Buckets(one_size, longest, lengths=(longest,))
    candidates = [Buckets(one_size, longest)]
    # Smaller sizes for longer buckets need more dummy examples, which BatchNorm and a coupled loss see.
    if not (planner.virtual_devices or module.dependence[training].mixes):
        budgets = {min(planner.max_tokens, size * longest / 2**halvings) for halvings in range(7)}
        candidates += [Buckets(size, longest, budget) for budget in sorted(budgets)]
    if planner.packed and training:  # evaluation is sorted by length, which leaves little to gain
        sequences = math.ceil(one_size * examples.lengths.mean() / (PACKED_LENGTH * longest))
        candidates.append(Buckets(one_size, longest, sequences=sequences))

    def try_out(buckets: Buckets) -> list[list[Shape]]:
        trial = replace(planner, buckets=buckets, processes=devices)
        return [[part.shape for part in trial.plan(lengths, 0) if part.shape] for lengths in tried]

    most_buckets = 2 if config.torch_compile else None if training else 3
    return choose_buckets(candidates, try_out, planner.overhead, most_buckets)


def evaluation_batches(module: TaskModule, config: Config, split: Split, processes: int) -> list[GlobalBatch]:
    """The examples of each gather. Virtual devices get batches as large as in training."""
    size = (
        config.batch_size
        if virtual_devices(module, config, training=False)
        else MAX_EVAL_EXAMPLES * processes
    )
    return batches_by_length(split.examples, size)
