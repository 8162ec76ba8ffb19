"""Autocast under FSDP: the same numbers as under DDP, with no 16-bit copy of the model on each process.

FSDP's own mixed precision would also round norms, embeddings and the sums between the layers.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers.pytorch_utils import Conv1D

MULTIPLYING = (nn.Linear, Conv1D, nn.modules.conv._ConvNd)


def rounding_again_in_backward() -> saved_tensors_hooks:
    """Within it, the backward pass keeps no rounded weight. It rounds the one that FSDP gathers again."""
    return saved_tensors_hooks(set_aside, lambda bring_back: bring_back())


def set_aside(saved: Tensor) -> Callable[[], Tensor]:
    base = saved if saved._base is None else saved._base  # a Linear saves the transpose
    node = base.grad_fn
    source = node.next_functions[0][0] if node and node.name() == "ToCopyBackward0" else None
    weight = getattr(source, "variable", None)
    if isinstance(weight, nn.Parameter) and weight.stride() == base.stride():
        kind, view = (saved.device, saved.dtype), (saved.size(), saved.stride(), saved.storage_offset())
        return lambda: weight.detach().to(*kind).as_strided(*view)
    kept, version = saved.detach(), saved._version

    def unchanged() -> Tensor:
        if kept._version != version:  # under these hooks, torch leaves this check out
            raise RuntimeError("A tensor that the backward pass needs was changed by an in-place operation.")
        return kept

    return unchanged


def rounded_anyway(layers: Iterable[nn.Module]) -> set[Tensor]:
    """The float32 matrices that autocast rounds before every use."""
    parts = (part for layer in layers for part in layer.modules() if isinstance(part, MULTIPLYING))
    return {w for part in parts for w in part.parameters(False) if w.ndim > 1 and w.dtype == torch.float32}


def gather_in(dtype: torch.dtype, weight: Any) -> None:
    """Round a weight's shards before they are gathered, which halves the traffic."""
    shard, is_trained = weight._local_tensor, weight.requires_grad

    def before(mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[tuple[Tensor], None]:
        return (shard.to(dtype),), None

    def after(
        gathered: tuple[Tensor], metadata: None, held: torch.dtype, *, out: Tensor | None = None
    ) -> Any:
        if not is_trained:
            return gathered[0], []
        # FSDP wants one type for all of a layer's gradients, so a trained weight is widened again.
        whole = gathered[0].to(held) if out is None else out.data.copy_(gathered[0])
        gathered[0].untyped_storage().resize_(0)
        return whole, [whole]

    # FSDP's hooks for a tensor that travels in another form. It looks for them on the shard.
    shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather = before, after
