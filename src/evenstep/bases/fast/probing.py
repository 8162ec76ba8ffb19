"""What the fast paths' probes share. Each compares with the model's own outputs, on a few examples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.lib.probing import left_as_found, raised

SHORT = 9  # tokens


class Unfit(Exception):
    """Why a fast path doesn't suit a model."""


@contextmanager
def trying(name: str, outcomes: dict[str, str | None], model: nn.Module) -> Iterator[None]:
    """Around a fast path's probe. Its outcome is None if it passed, and otherwise the reason."""
    try:
        with left_as_found(model):
            yield
        outcomes[name] = None
    except Exception as error:  # whatever a model raises, the plain path may still work
        outcomes[name] = str(error) if isinstance(error, Unfit) else f"the probe raised {raised(error)}"


def probe_inputs(model: Any, longest: int = SHORT) -> tuple[dict[str, Tensor], list[int]]:
    """A few examples of uneven length, in ordinary tokens."""
    lengths, size = [longest, 5, 3, 2], model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(size // 4, size // 2, (4, longest), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}, lengths


def alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= 2e-5 * second.abs().max())


def stack_of(model: nn.Module) -> nn.Module:
    """The module that holds the list of layers."""
    for part in model.modules():
        if any(isinstance(child, nn.ModuleList) for child in part.children()):
            return part
    raise Unfit("the model has no list of layers")
