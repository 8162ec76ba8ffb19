"""How many tokens a micro-batch may have, for a model on a device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from evenstep.config import Config
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.model.module import TaskModule
from evenstep.lib.errors import UserError
from evenstep.lib.layers import layers_of

MAX_TOKENS = 16384  # enough to keep any device busy
CHUNK_BYTES = 2**30  # for the logits that the chunked head makes at a time
MOST_EXPERTS = 8  # that a token is sent to


class Usage(NamedTuple):
    """How a model is run, as far as its activations depend on that."""

    training: bool
    pairs: int = 0
    """The scores that attention holds for each token and head. FlashAttention and its like hold none."""
    in_16_bits: bool = False
    recomputes: bool = False
    chunks_logits: bool = False
    padding: float = 1
    """Positions for each packed token in the padded shape, which is the one that a head sees."""


def tokens_on_a_cpu(module: TaskModule, config: Config, longest: int, training: bool) -> float:
    """A CPU process that runs out of memory is killed, with no chance to retry, so it starts low."""
    if training:  # with LoRA, activations are most of the memory, and a further micro-batch costs little
        return 1024 if config.lora and module.fast_paths.packs else 4096
    if module.task.generates:  # each new token reads all weights, so many rows should share that cost
        return 2048
    # Beyond a few examples or 512 tokens, a larger micro-batch costs memory and gains little.
    return min(2048, max(512, 4 * longest))


def tokens_that_fit(module: TaskModule, config: Config, backend: Backend, usage: Usage) -> float:
    room = free_memory(module, config, backend, usage.training) - CHUNK_BYTES * usage.chunks_logits
    return min(MAX_TOKENS, max(1, room // token_bytes(module, usage)))


def free_memory(module: TaskModule, config: Config, backend: Backend, training: bool) -> float:
    """What is left for activations."""
    memory = 0.9 * backend.least_memory()
    rounded, gradient = 2 * (backend.precision != "no"), 4 * training
    state = gradient + 8 * config.trains  # AdamW's two moments stay during an evaluation
    weights = set(module.parameters())
    if not backend.sharded:
        return memory - bytes_of(weights, state + rounded)
    layers = [set(layer.parameters()) for layer in layers_of(module)]
    in_layers = set().union(*layers)
    memory -= 0 if backend.offloads else bytes_of(weights, state) / backend.accelerator.num_processes
    # Embeddings and heads stay gathered. A layer is, while the next one arrives and the last one is reduced.
    memory -= bytes_of(weights - in_layers, rounded + 2 * gradient)
    if not backend.reshards or (module.task.generates and not training):
        memory -= bytes_of(in_layers, rounded)
    return memory - 3 * max((bytes_of(layer, rounded + gradient) for layer in layers), default=0)


def refuse_unfit_decoding(module: TaskModule, config: Config, backend: Backend) -> None:
    if not (backend.sharded and module.task.generates):
        return
    if (left := free_memory(module, config, backend, training=False)) < 0:
        raise UserError(
            f"To generate, each process holds the whole model, which takes about {-left / 1e9:.3g} GB more "
            "than a device has. Add --max_new_tokens 0, to evaluate the loss alone."
        )


def bytes_of(weights: Iterable[nn.Parameter], more_if_trained: int) -> int:
    return sum(w.numel() * (w.element_size() + more_if_trained * w.requires_grad) for w in weights)


def token_bytes(model: nn.Module, usage: Usage) -> float:
    """A generous guess at the activations of one token.

    tests/engine/data/test_limits.py compares it with the real peaks of common models.
    """
    # The backward pass needs every matrix's input and output, and about as much again from between them.
    # Autocast leaves norms and the sums between the layers in float32.
    per_value = 4 * ((1.3 if usage.in_16_bits and usage.training else 2) + usage.pairs / 200)
    if any(isinstance(part, nn.Conv2d) for part in model.modules()):
        per_value *= 6  # an image's token is a square of 32 pixels, which a layer sees as several places
    layers = layers_of(model)
    of_layers, values = [values_in(layer) for layer in layers], values_in(model)
    if not usage.training:
        values /= 4
    elif usage.recomputes and layers:  # each layer keeps only its input, and one at a time runs again
        values += 1.25 * max(of_layers) - sum(of_layers) * 7 / 8
    computed = layers if usage.chunks_logits else [model]
    widest = max((max(shape_of(weight)) for part in computed for weight in matrices(part)), default=1)
    return per_value * values + 4 * 4 * widest * usage.padding  # usually the logits, in four copies


def values_in(model: nn.Module) -> float:
    """About the inputs and outputs of its matrices, for one token."""
    total = 0.0
    for part in model.modules():
        for shape in (shape_of(weight) for weight in matrices(part, recurse=False)):
            is_stack = len(shape) == 3 and not isinstance(part, nn.modules.conv._ConvNd)  # of experts
            used, rows, columns = (min(shape[0], MOST_EXPERTS), *shape[1:]) if is_stack else (1, *shape[:2])
            total += used * 2 * math.sqrt(rows * columns)
    return total


def matrices(model: nn.Module, recurse: bool = True) -> list[nn.Parameter]:
    parts = (part for part in (model.modules() if recurse else [model]) if not isinstance(part, nn.Embedding))
    return [weight for part in parts for weight in part.parameters(recurse=False) if weight.ndim > 1]


def bytes_sent(model: nn.Module, backend: Backend, training: bool) -> int:
    """For each micro-batch: FSDP gathers the weights for both passes, and sums float32 gradients."""
    if not backend.sharded:
        return 0
    gathers = (4 if backend.precision == "no" else 2) * (1 + (training and backend.reshards))
    return sum(w.numel() * (gathers + 4 * (training and w.requires_grad)) for w in model.parameters())


def count_weights(model: nn.Module) -> tuple[int, int]:
    """The number of all parameters, and of those that each token is multiplied by."""
    everything, multiplied = model.parameters(), set(matrices(model))
    return sum(math.prod(shape_of(w)) for w in everything), sum(math.prod(shape_of(w)) for w in multiplied)


def shape_of(weight: nn.Parameter) -> tuple[int, ...]:
    """A 4-bit matrix is held as one column of bytes."""
    return tuple(getattr(weight, "quant_state", weight).shape)
