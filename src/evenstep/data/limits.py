"""How large a micro-batch may be, for a task and its model on a device."""

import math

from torch import nn

from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.planning import Planner, Shapes, micro_batch_overhead
from evenstep.tasks.base import Task

MAX_EVAL_EXAMPLES = 256
MAX_GENERATING_EXAMPLES = 64


def make_planner(task: Task, model: nn.Module, split: Split, backend: Backend, training: bool) -> Planner:
    config, processes = task.config, backend.accelerator.num_processes
    device, most = next(model.parameters()).device.type, config.max_micro_batch_size or math.inf
    if not training:
        most = min(most, MAX_GENERATING_EXAMPLES if task.generates else MAX_EVAL_EXAMPLES)
    planner = Planner(
        processes,
        overhead=micro_batch_overhead(device, *count_weights(model)),
        max_examples=most,
        max_tokens=token_limit(task, split, device, training),
        packed=task.packs and (training or not task.generates),
        lockstep=backend.lockstep,
    )
    if (backend.fixed_shapes and device != "cpu") or (config.torch_compile and training):
        lengths = split.examples.lengths.tolist()
        longest = max(*lengths, (split.stream and task.max_length) or 1)
        size = int(min(math.ceil(config.batch_size / processes), most))
        planner.shapes = Shapes.choose(lengths, longest, size, processes)
    return planner


def token_limit(task: Task, split: Split, device: str, training: bool) -> float:
    """A CPU process that runs out of memory is killed, with no chance to retry, so it starts low."""
    if device != "cpu":
        return math.inf if training else 16384
    if training:
        return 4096
    if task.generates:  # each new token reads all weights, so many rows should share that cost
        return 2048
    # Beyond a few examples or 512 tokens, a larger micro-batch costs memory and gains little.
    return min(2048, max(512, 4 * int(split.examples.lengths.max(initial=0))))


def count_weights(model: nn.Module) -> tuple[int, int]:
    """The number of all parameters, and of those outside embeddings, which each token is multiplied by."""
    parts = [part for part in model.modules() if not isinstance(part, nn.Embedding)]
    multiplied = {id(weight): weight.numel() for part in parts for weight in part.parameters(recurse=False)}
    return sum(weight.numel() for weight in model.parameters()), sum(multiplied.values())
