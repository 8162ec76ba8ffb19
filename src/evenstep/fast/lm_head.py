"""A language model's head and loss on target positions only, a chunk at a time.

The logits of a whole batch are usually its largest tensor, and are copied several times. Here only one
chunk of them ever exists, and its gradient is computed while it does.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.fast.probing import Unfit, alike, probe_inputs

LOGITS_IN_A_CHUNK = 2**24
LOGITS_IN_A_CHUNK_ON_A_GPU = 2**27
LOGITS_IN_A_BLOCK = 2**20

Tile = tuple[slice, list[slice]]


def token_losses(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """As `cross_entropy(head(hidden), targets, reduction="none")`, for losses that get one weight."""
    return ChunkedLoss.apply(hidden, head.weight, head.bias, targets, torch.is_grad_enabled())


def tiles(tokens: int, vocabulary: int, device: str, *, keeps_logits: bool) -> Iterator[Tile]:
    """Chunks of tokens that fit in memory, each with blocks of the vocabulary that fit in a CPU's cache."""
    room = LOGITS_IN_A_CHUNK if device == "cpu" else LOGITS_IN_A_CHUNK_ON_A_GPU
    chunks = math.ceil(tokens * vocabulary / room) if keeps_logits or device != "cpu" else 1
    for part in even_slices(tokens, chunks):
        blocks = (part.stop - part.start) * vocabulary / LOGITS_IN_A_BLOCK if device == "cpu" else 1
        yield part, even_slices(vocabulary, math.ceil(blocks))


def even_slices(size: int, count: int) -> list[slice]:
    count = max(1, min(size, count))
    return [slice(size * number // count, size * (number + 1) // count) for number in range(count)]


def within(block: slice, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's index in this block, and whether it is there at all. Both as one row."""
    ids = targets[None].clamp(block.start, block.stop - 1)
    return ids - block.start, ids == targets


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """The first product overwrites `total`, which saves filling it with zeros."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    else:
        (total.copy_ if is_first else total.add_)(left @ right)


def shrinkage(hidden: Tensor, dtype: torch.dtype) -> Tensor | float:
    """What to divide each feature by, so that its sum over the tokens stays below fp16's 65,504.

    The weight's gradient is such a sum. It is made before the loss scale is known, so that can't help.
    """
    return (hidden.float().abs().sum(dim=0) / 2**15).clamp(min=1) if dtype == torch.float16 else 1.0


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, training: bool
    ) -> Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        matrix, ctx.shrinkage = weight.to(dtype), shrinkage(hidden, dtype)
        losses = hidden.new_empty(len(targets), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden, dtype=torch.float32) if wanted[0] else None
        d_weight = torch.empty_like(weight) if wanted[1] else None
        d_bias = torch.zeros_like(bias) if bias is not None and wanted[2] else None

        for part, blocks in tiles(len(targets), len(weight), device, keeps_logits=any(wanted)):
            inputs, of_target = hidden[part].to(dtype), torch.zeros_like(losses[part])
            kept, tops, totals = [], [], []  # for each block: exp(logits - their top), that top, and the sum
            for block in blocks:
                # A column for each token: MKL computes this product faster than its transpose.
                logits = (matrix[block] @ inputs.T).float()
                if bias is not None:
                    logits += bias[block, None]
                ids, is_here = within(block, targets[part])
                of_target += logits.gather(0, ids).where(is_here, 0)[0]
                tops.append(logits.amax(dim=0))
                totals.append(logits.sub_(tops[-1]).exp_().sum(dim=0))
                if any(wanted):
                    kept.append(logits)
            top = torch.stack(tops).amax(dim=0)
            rescaling = (torch.stack(tops) - top).exp()
            total = (torch.stack(totals) * rescaling).sum(dim=0)
            losses[part] = total.log() + (top - of_target)

            shrunk = (hidden[part] / ctx.shrinkage).to(dtype)
            for block, exps, scale in zip(blocks, kept, rescaling / total):
                ids, is_here = within(block, targets[part])
                d_logits = exps.mul_(scale).scatter_add_(0, ids, -is_here.float()).to(dtype)
                if d_hidden is not None:
                    add_product(d_hidden[part], d_logits.T, matrix[block], is_first=block.start == 0)
                if d_weight is not None:
                    add_product(d_weight[block], d_logits, shrunk, is_first=part.start == 0)
                if d_bias is not None:
                    d_bias[block] += d_logits.sum(dim=1, dtype=torch.float32)
        ctx.gradients = d_hidden, d_weight, d_bias
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, d_weight, d_bias), ctx.gradients = ctx.gradients, None
        if d_hidden is not None:
            d_hidden *= d_losses[:, None]
        for summed, shrunk_by in ((d_weight, ctx.shrinkage), (d_bias, 1)):
            if summed is not None:
                # These were summed over the tokens before any token's weight was known.
                message = "The chunked LM head weights all tokens alike. Use --fast_paths false."
                check = torch._assert if d_losses.is_mps else torch._assert_async  # MPS has it from 2.13 on
                check(d_losses.isclose(d_losses[:1], atol=0, equal_nan=True).all(), message)
                summed *= d_losses[:1].sum() * shrunk_by
        return d_hidden, d_weight, d_bias, None, None


def probe_head(model: Any, logits_of: Callable[[dict[str, Tensor]], Tensor]) -> None:
    """Raises unless the logits are just a Linear of the last hidden state."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or model.base_model is model:
        raise Unfit("the head isn't a plain Linear apart from the body")
    inputs, _ = probe_inputs(model)
    real = inputs["attention_mask"].bool()
    # Magnified, since a cap doesn't show on small logits.
    with head.register_forward_hook(lambda module, args, logits: logits * 1000):
        ours = head(model.base_model(**inputs).last_hidden_state)
        if not alike(ours[real], logits_of(inputs)[real]):
            raise Unfit("the model scales, caps or otherwise changes its logits")
