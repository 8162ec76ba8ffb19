"""Frozen matrices in 16 bits. Autocast would round them in every pass, and keep that copy beside them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def hold_frozen_in(dtype: torch.dtype, model: nn.Module) -> None:
    """Frozen matrices get `dtype`. Trained weights, norms, biases and buffers become float32."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_frozen_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and not tensor.requires_grad
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if is_frozen_matrix else torch.float32)
    for part in model.modules():
        # Otherwise the sum over the layers would be kept in 16 bits too.
        if isinstance(holder_of_weights(part), nn.Embedding):
            part.register_forward_hook(output_in_float32)


def holder_of_weights(module: Any) -> nn.Module:
    """peft's layer for trainable tokens computes with the weight of a layer that it never calls."""
    return module.base_layer if "trainable_tokens_delta" in module._modules else module


def output_in_float32(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.float()


@contextmanager
def computing_in_float32(model: nn.Module) -> Iterator[None]:
    """For the probes, which compare to float32 rounding. Each matrix is widened only while it is used."""
    held = {weight: weight.data for weight in model.parameters() if weight.element_size() == 2}

    def widen(module: nn.Module, args: Any) -> None:
        for weight in held.keys() & holder_of_weights(module).parameters(recurse=False):
            weight.data = held[weight].float()

    def narrow(module: nn.Module, args: Any, output: Any) -> None:
        for weight in held.keys() & holder_of_weights(module).parameters(recurse=False):
            weight.data = held[weight]

    with ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(narrow, always_call=True))
        yield
