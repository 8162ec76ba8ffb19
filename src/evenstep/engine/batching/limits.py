"""How many tokens a micro-batch may have, for a model on a device."""

import math

from torch import nn

from evenstep.config import Config
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import from_everyone
from evenstep.engine.model.module import TaskModule

MAX_TOKENS = 16384  # enough to keep any device busy


def tokens_on_a_cpu(module: TaskModule, config: Config, longest: int, training: bool) -> float:
    """A CPU process that runs out of memory is killed, with no chance to retry, so it starts low."""
    if training:  # with LoRA, activations are most of the memory, and a further micro-batch costs little
        return 1024 if config.lora and module.fast_paths.packs else 4096
    if module.task.generates:  # each new token reads all weights, so many rows should share that cost
        return 2048
    # Beyond a few examples or 512 tokens, a larger micro-batch costs memory and gains little.
    return min(2048, max(512, 4 * longest))


def tokens_that_fit(
    model: nn.Module, longest: int, backend: Backend, training: bool, drops_scores: bool = False
) -> float:
    accelerator = backend.accelerator
    memory = 0.9 * min(from_everyone(accelerator, backend.memory()))  # the least, so that all plan alike
    memory -= state_bytes(model, training) / (accelerator.num_processes if backend.sharded else 1)
    # Without dropout, CUDA's attention seldom holds a number for each pair of tokens, and DDP can retry.
    pairs = 0 if accelerator.device.type == "cuda" and not (backend.lockstep or drops_scores) else longest
    return min(MAX_TOKENS, max(1, memory // token_bytes(model, pairs, training)))


def state_bytes(model: nn.Module, training: bool) -> int:
    """The weights and, for each one that is trained, a 16-bit copy, its gradient and AdamW's two moments."""
    beside = 2 + 4 + 8 if training else 2
    return sum(w.numel() * (w.element_size() + beside * w.requires_grad) for w in model.parameters())


def token_bytes(model: nn.Module, pairs: int, training: bool) -> float:
    """A generous guess at the activations of one token, which attends to `pairs` others.

    tests/engine/data/test_limits.py compares it with the real peaks of common models.
    """
    shapes = [shape_of(weight)[:2] for weight in multiplied_weights(model) if weight.ndim > 1]
    # The backward pass needs every matrix's input and output, and about as much again from between them.
    in_layers = sum(2 * math.sqrt(rows * columns) for rows, columns in shapes) * (2 + pairs / 200)
    if any(isinstance(part, nn.Conv2d) for part in model.modules()):
        in_layers *= 6  # an image's token is a square of 32 pixels, which a layer sees as several places
    logits = 4 * max(map(max, shapes), default=1)
    return 4 * ((in_layers if training else in_layers / 4) + logits)


def count_weights(model: nn.Module) -> tuple[int, int]:
    """The number of all parameters, and of those that each token is multiplied by."""
    everything, multiplied = model.parameters(), multiplied_weights(model)
    return sum(math.prod(shape_of(w)) for w in everything), sum(math.prod(shape_of(w)) for w in multiplied)


def shape_of(weight: nn.Parameter) -> tuple[int, ...]:
    """A 4-bit matrix is held as one column of bytes."""
    return tuple(getattr(weight, "quant_state", weight).shape)


def multiplied_weights(model: nn.Module) -> set[nn.Parameter]:
    parts = [part for part in model.modules() if not isinstance(part, nn.Embedding)]
    return {weight for part in parts for weight in part.parameters(recurse=False)}
