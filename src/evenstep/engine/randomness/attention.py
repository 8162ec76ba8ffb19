"""Attention with dropout. As in torch, every head, query and key has a draw of its own."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evenstep.engine.randomness.draws import ATTENTION, Draws, NotKeyed
from evenstep.engine.randomness.hashing import kept

FUSES_DROPOUT = ("cuda", "xpu")  # elsewhere torch's own attention also writes its scores out, to drop some


def attend(
    draws: Draws,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `scaled_dot_product_attention`."""
    if not 0 < dropout_p < 1:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value))
    shape = *torch.broadcast_shapes(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2]
    keep = kept(draws.bits(ATTENTION, shape, query.device), dropout_p)
    if is_causal:
        attn_mask = torch.ones(shape[-2:], dtype=torch.bool, device=query.device).tril()
    value = value * (1 / (1 - dropout_p))
    if query.device.type in FUSES_DROPOUT:
        return in_a_fused_kernel(query, key, value, attn_mask, keep, scale)
    return kept_weights(query, key, attn_mask, keep, scale) @ value


def in_a_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keep: Tensor, scale: float | None
) -> Tensor:
    """A kernel takes no dropout mask, but it takes an attention mask. So each key gets a twin with value 0.

    A query sees the key where it is kept, and the twin where it is dropped. The softmax has the same sum.
    """
    sees = torch.cat([keep, ~keep], dim=-1)
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], keep.shape[-1]).tile(2)
        sees = sees & mask if mask.dtype == torch.bool else torch.where(sees, mask, -math.inf)
    key, value = torch.cat([key, key], dim=-2), functional.pad(value, (0, 0, 0, value.shape[-2]))
    return functional.scaled_dot_product_attention(query, key, value, sees, scale=scale)


def kept_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, keep: Tensor, scale: float | None
) -> Tensor:
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if mask is not None:
        # With a finite floor, a query that sees no key gives 0, as in torch, and not NaN.
        floor, is_added = torch.finfo(scores.dtype).min, mask.is_floating_point()
        scores = scores + (mask.to(scores.dtype).clamp(min=floor) if is_added else ~mask * floor)
        keep = keep & (mask > -math.inf if is_added else mask)
    return (scores.softmax(dim=-1) * keep).to(query.dtype)


def multi_head_attention(draws: Draws, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """What nn.MultiheadAttention calls. torch hands it over whole, and so hides the attention within."""
    *inputs, _, heads, in_weight, in_bias, bias_k, _, adds_zeros, rate, out_weight, out_bias = args
    if not (options["training"] and rate):
        return functional.multi_head_attention_forward(*args, **options)
    if (
        inputs[0].ndim != 3
        or bias_k is not None
        or adds_zeros
        or options["static_k"] is not None
        or rate == 1
    ):
        raise NotKeyed
    separate = options["use_separate_proj_weight"]
    weights = [options[f"{name}_proj_weight"] for name in "qkv"] if separate else in_weight.chunk(3)
    projected = map(functional.linear, inputs, weights, [None] * 3 if in_bias is None else in_bias.chunk(3))
    query, key, value = (x.unflatten(2, (heads, -1)).permute(1, 2, 0, 3) for x in projected)

    mask, padding = as_added(options["attn_mask"], query), as_added(options["key_padding_mask"], query)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]

    if options["need_weights"]:
        keep = kept(draws.bits(ATTENTION, (*query.shape[:3], key.shape[2]), query.device), rate)
        shown = kept_weights(query, key, mask, keep, None) / (1 - rate)
        output, shown = shown @ value, shown.mean(dim=1) if options["average_attn_weights"] else shown
    else:
        output, shown = attend(draws, query, key, value, mask, rate), None
    return functional.linear(output.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias), shown


def as_added(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """nn.MultiheadAttention's boolean masks are true for what is hidden."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
