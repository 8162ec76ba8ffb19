"""torch's random functions, with torch's arguments, after the `Draws` that their numbers come from."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evenstep.engine.randomness.attention import attend, multi_head_attention
from evenstep.engine.randomness.draws import Draws, NotKeyed
from evenstep.engine.randomness.hashing import kept, mix

INTEGER = "integer"


def dropout(
    draws: Draws, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, planes: int = 0
) -> Tensor:
    """The last `planes` axes share a draw, so that whole channels are dropped."""
    if not (training and 0 < p < 1):  # nothing is drawn
        return functional.dropout(input, p, training, inplace)
    own = 2 if planes == 2 else input.ndim - planes  # dropout2d takes any first two axes for the channels
    shape = *input.shape[:own], *[1] * (input.ndim - own)
    dropped = input * kept(draws.bits("dropout", shape, input.device), p) * (1 / (1 - p))
    return input.copy_(dropped) if inplace else dropped


def uniform(draws: Draws, values: Tensor, low: float = 0, to: float = 1, **named: float) -> Tensor:
    low, below_one = named.get("from", low), 1 - torch.finfo(values.dtype).eps / 2  # 16 bits would round up
    return values.copy_(draws.fractions("uniform", values).clamp(max=below_one) * (to - low) + low)


def normal(draws: Draws, values: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    if values.is_complex():
        raise NotKeyed
    return values.copy_(torch.erfinv(2 * draws.fractions("normal", values) - 1) * (std * math.sqrt(2)) + mean)


def bernoulli(draws: Draws, values: Tensor, p: Tensor | float = 0.5) -> Tensor:
    return values.copy_(draws.fractions("uniform", values) < p)


def new_bernoulli(draws: Draws, input: Tensor, p: float | None = None) -> Tensor:
    return bernoulli(draws, torch.empty_like(input), input if p is None else p)


def new_normal(draws: Draws, mean: Any = 0, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    values = torch.empty_like(mean + std) if size is None else torch.empty(size, **options)
    return normal(draws, values, *(x.detach() if isinstance(x, Tensor) else x for x in (mean, std)))


def randint(draws: Draws, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    *bounds, size = *args, *(options.pop(name) for name in ("low", "high", "size") if name in options)
    low, high = [0, *bounds][-2:]
    if not 0 < high - low <= 2**24:  # beyond it, 32 bits would favour the low numbers
        raise NotKeyed
    values = torch.empty(size, dtype=dtype or torch.int64, **options)
    bits = mix(draws.bits(INTEGER, values.shape, values.device))
    return values.copy_((bits.long() + 2**31) % (high - low) + low)


def filled(
    empty: Callable, fill: Callable, draws: Draws, *args: Any, requires_grad: bool = False, **options: Any
) -> Tensor:
    values = fill(draws, empty(*args, **options))
    return values.requires_grad_() if requires_grad else values


STAND_INS: dict[Callable, Callable] = {
    functional.dropout: dropout,
    functional.dropout1d: partial(dropout, planes=1),
    functional.dropout2d: partial(dropout, planes=2),
    functional.dropout3d: partial(dropout, planes=3),
    torch.dropout: lambda draws, input, p, train: dropout(draws, input, p, train),
    functional.scaled_dot_product_attention: attend,
    functional.multi_head_attention_forward: multi_head_attention,
    torch.rand: partial(filled, torch.empty, uniform),
    torch.rand_like: partial(filled, torch.empty_like, uniform),
    Tensor.uniform_: uniform,
    torch.randn: partial(filled, torch.empty, normal),
    torch.randn_like: partial(filled, torch.empty_like, normal),
    torch.normal: new_normal,
    Tensor.normal_: normal,
    torch.bernoulli: new_bernoulli,
    Tensor.bernoulli: new_bernoulli,
    Tensor.bernoulli_: bernoulli,
    torch.randint: randint,
}
