"""transformers' "sdpa" attention, with shortcuts for packed sequences.

Their block-diagonal mask rules out FlashAttention, and the blocks that it hides are computed all the same.
So the mask carries the examples' `Spans`. A model that changes its mask drops them, and gets no shortcut.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from evenstep.bases.fast.probing import Unfit
from evenstep.lib.extensions import PackedTokens

VARLEN = "varlen attention"


@dataclass
class Spans:
    lengths: list[int]
    """Of the examples, through all sequences. The padding that ends a sequence counts as one."""

    bounds: Tensor
    """0 and the running sum of the lengths, in int32 on the device."""

    causal: bool
    one_by_one: bool = False
    varlen: bool = False
    head_sizes: set[int] = field(default_factory=set)
    """Those that `attention` has met. It stays empty with a model that has an attention of its own."""
    tokens: PackedTokens | None = None


def register_attention() -> None:
    """Under the name that models already use, so that they build their masks and caches as before."""
    AttentionInterface.register("sdpa", attention)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """From (sequences, heads, tokens, head size) to (sequences, tokens, heads, head size)."""
    spans: Spans | None = getattr(attention_mask, "spans", None)
    if spans and kwargs.get("position_bias") is None:
        spans.head_sizes |= {query.shape[-1], value.shape[-1]}
        if spans.one_by_one:
            return one_by_one(module, (query, key, value), spans, kwargs | {"is_causal": spans.causal}), None
        if spans.varlen and not kwargs.get("dropout") and torch.is_autocast_enabled(query.device.type):
            dtype = torch.get_autocast_dtype(query.device.type)
            return varlen(query.to(dtype), key.to(dtype), value.to(dtype), spans, kwargs.get("scaling")), None
    if attention_mask is None and key.shape[1] < query.shape[1] and query.shape[2] > 1 and lacks_flash(query):
        # Of CUDA's other kernels, only the one that holds every score takes fewer keys than queries.
        ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        return sdpa_attention_forward(ungrouped, query, *per_head(query, key, value), None, **kwargs)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def one_by_one(module: nn.Module, inputs: Sequence[Tensor], spans: Spans, settings: dict) -> Tensor:
    assert spans.tokens
    outputs, examples = [], zip(*(tensor.split(spans.lengths, dim=2) for tensor in inputs))
    for bounds, example in zip(pairwise([0, *accumulate(spans.lengths)]), examples):
        spans.tokens.attending = slice(*bounds)
        outputs.append(sdpa_attention_forward(module, *example, None, **settings)[0])
    spans.tokens.attending = slice(0, None)
    return torch.cat(outputs, dim=1)


def lacks_flash(query: Tensor) -> bool:
    if not query.is_cuda:
        return False
    in_16_bits = query.element_size() == 2 or torch.is_autocast_enabled("cuda")
    return not in_16_bits or torch.cuda.get_device_capability(query.device) < (8, 0)


def per_head(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    """In grouped-query attention, several heads share their keys and values."""
    sharing = query.shape[1] // grouped[0].shape[1]
    return [tensor.repeat_interleave(sharing, dim=1) if sharing > 1 else tensor for tensor in grouped]


def varlen(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # a torch before 2.11 fails the probe here

    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    longest, window = max(spans.lengths), (-1, 0 if spans.causal else -1)
    (k, v), bounds = per_head(q, k, v), spans.bounds  # torch 2.11 has no `enable_gqa`
    output: Any = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=window)
    return output.unflatten(0, (len(query), -1))


def probe_varlen(head_sizes: set[int], device: torch.device, dtype: torch.dtype, *, causal: bool) -> None:
    """Raises unless the kernel gives torch's plain outputs and gradients, on this device and in this type."""
    if len(head_sizes) != 1:
        raise Unfit("the model has an attention of its own, or heads of several sizes")
    lengths, generator = [40, 1, 23], torch.Generator().manual_seed(0)
    spans = Spans(lengths, torch.tensor([0, 40, 41, 64], dtype=torch.int32, device=device), causal)
    drawn = [torch.randn(1, heads, 64, *head_sizes, generator=generator) for heads in (4, 2, 2)]
    with torch.enable_grad():
        query, key, value = inputs = [tensor.requires_grad_() for tensor in drawn]
        visible = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))
        keys, values = per_head(query, key, value)
        plain = nn.functional.scaled_dot_product_attention(
            query, keys, values, visible.tril() if causal else visible, scale=0.1
        )
        ours = varlen(query.to(device, dtype), key.to(device, dtype), value.to(device, dtype), spans, 0.1)
        outputs = ours.float().cpu(), plain.transpose(1, 2)
        results = [(output, *torch.autograd.grad(output.square().sum(), inputs)) for output in outputs]
    if not all((found - right).norm() <= 0.02 * right.norm() for found, right in zip(*results)):
        raise Unfit("it gives other results on this device")
