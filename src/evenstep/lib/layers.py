"""Layers that need care: dropout and BatchNorm, which train otherwise than they evaluate, and frozen ones."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

# How the names of rates end. `dropout_samples` is no rate.
DROPS_VALUES = r"(dropout|pdrop)(_?(p|prob|probability|rate|ratio))?\d*$"
DROPS_LAYERS = r"(layerdrop|drop_prob|drop_path)(_(p|prob|rate))?$"


def rates(model: nn.Module, pattern: str) -> Iterator[tuple[Any, str, float]]:
    """Attention, for one, keeps its rate as a plain number: on the module, or on its config."""
    for part in model.modules():
        for owner in (part, getattr(part, "config", None)):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if type(value) in (int, float) and 0 <= value < 1 and re.search(pattern, name):
                    yield owner, name, value


def set_dropout(model: nn.Module, rate: float) -> None:
    """A rate of 0 also ends the dropping of whole layers, and a router's jitter. LoRA's has its own flag."""
    for name, part in model.named_modules():
        if isinstance(part, _DropoutNd) and ".lora_dropout." not in name:
            part.p = rate
    for owner, name, _ in rates(model, DROPS_VALUES if rate else f"{DROPS_VALUES}|{DROPS_LAYERS}"):
        setattr(owner, name, rate)
    # Jitter keeps its amount, by which some routers also choose their experts in evaluation.
    for router, _, amount in rates(model, "jitter"):
        if rate == 0 and amount and isinstance(router, nn.Module):
            router.register_forward_pre_hook(lambda part, args: setattr(part, "training", False))


def has_dropout(model: nn.Module) -> bool:
    in_modules = any(isinstance(part, _DropoutNd) and part.p for part in model.modules())
    settings = rates(model, f"{DROPS_VALUES}|{DROPS_LAYERS}")
    return in_modules or any(rate for owner, _, rate in settings if isinstance(owner, nn.Module))


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks of a model: the members of its outermost ModuleLists, else of its Sequentials."""

    def members(parent: nn.Module, container: type) -> list[nn.Module]:
        found: list[nn.Module] = []
        for child in parent.children():
            is_layer = isinstance(parent, container) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            found += [child] if is_layer else members(child, container)
        return [layer for layer in found if any(True for _ in layer.parameters())]

    return members(module, nn.ModuleList) or members(module, nn.Sequential)


def remember_ties(module: nn.Module) -> Callable[[], None]:
    """Returns a function that ties shared weights again. A move to XLA or to the meta device unties them."""
    slots = [
        (part, name, id(weight)) for part in module.modules() for name, weight in part._parameters.items()
    ]

    def tie() -> None:
        moved: dict[int, Any] = {}
        for part, name, was in slots:
            part._parameters[name] = moved.setdefault(was, part._parameters[name])

    return tie


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [part for part in model.modules() if isinstance(part, _BatchNorm)]


def buffer_slots(parts: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    return [(part, name, one) for part in parts for name, one in part._buffers.items() if one is not None]


def remember_buffers(parts: Iterable[nn.Module]) -> Callable[[], None]:
    """Returns a function that restores BatchNorm's statistics, and any other buffer that is saved."""
    kept = [
        (part, name, buffer.clone())
        for part, name, buffer in buffer_slots(parts)
        if name not in part._non_persistent_buffers_set
    ]

    def restore() -> None:
        for part, name, value in kept:
            part.get_buffer(name).copy_(value)

    return restore


@contextmanager
def scratch_buffers(module: nn.Module) -> Iterator[None]:
    """For a forward pass that mustn't count: it updates copies."""
    slots = buffer_slots(module.modules())
    for part, name, buffer in slots:
        setattr(part, name, buffer.clone())
    try:
        yield
    finally:
        for part, name, buffer in slots:
            setattr(part, name, buffer)


def frozen_type(precision: str) -> torch.dtype:
    """What autocast would round a frozen matrix to in every pass, so it may as well be held in that."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def hold_frozen_in(dtype: torch.dtype, model: nn.Module, *, is_sent: bool = False) -> None:
    """Frozen matrices get `dtype`, since autocast would round them in every pass and keep both copies.

    Trained weights, norms, biases and buffers become float32. Weights that will be sent are left as they are.
    """
    for tensor in () if is_sent else (*model.parameters(), *model.buffers()):
        is_frozen_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and not tensor.requires_grad
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if is_frozen_matrix else torch.float32)
    for part in model.modules():
        # Otherwise the sum over the layers would be kept in 16 bits too.
        if isinstance(holder_of_weights(part), nn.Embedding):
            part.register_forward_hook(output_in_float32)


def output_in_float32(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.float()


def holder_of_weights(module: Any) -> nn.Module:
    """peft's layer for trainable tokens computes with the weight of a layer that it never calls."""
    return module.base_layer if "trainable_tokens_delta" in module._modules else module
