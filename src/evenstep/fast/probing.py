"""What the probes share. Each tries a fast path on a few examples, against the model's own outputs."""

from typing import Any

import torch
from torch import Tensor, nn


def probe_inputs(model: Any) -> tuple[dict[str, Tensor], list[int]]:
    """A few short examples of uneven length, in ordinary tokens."""
    lengths, size = [9, 5, 3, 2], model.get_input_embeddings().num_embeddings
    ids = torch.randint(size // 4, size // 2, (4, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}, lengths


def alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= 2e-5 * second.abs().max())


def stack_of(model: nn.Module) -> nn.Module:
    """The module that holds the list of layers."""
    return next(m for m in model.modules() if any(isinstance(c, nn.ModuleList) for c in m.children()))
