"""A language model's head and loss on target positions only, a chunk at a time.

The logits of a whole batch are usually its largest tensor, and are copied several times. Here only one
chunk of them ever exists, and its gradient is computed while it does.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.fast.packing import alike, probe_inputs

LOGITS_IN_A_CHUNK = 2**24
LOGITS_IN_A_CHUNK_ON_A_GPU = 2**27


def token_losses(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """As `cross_entropy(head(hidden), targets, reduction="none")`, for losses that get one weight."""
    return ChunkedLoss.apply(hidden, head.weight, head.bias, targets, torch.is_grad_enabled())


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, training: bool
    ) -> Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        matrix = weight.to(dtype)
        losses = hidden.new_empty(len(targets), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.empty_like(weight) if wanted[1] else None
        d_bias = torch.zeros_like(bias) if bias is not None and wanted[2] else None

        room = LOGITS_IN_A_CHUNK if device == "cpu" else LOGITS_IN_A_CHUNK_ON_A_GPU
        chunks = max(1, math.ceil(len(targets) * len(weight) / room))
        for number in range(chunks):
            part = slice(len(targets) * number // chunks, len(targets) * (number + 1) // chunks)
            inputs, ids = hidden[part].to(dtype), targets[None, part]
            # A column for each token: MKL computes this product two to three times as fast as its transpose.
            logits = (matrix @ inputs.T).float()
            if bias is not None:
                logits += bias[:, None]
            of_target = logits.sub_(logits.amax(dim=0)).gather(0, ids)[0]
            total = logits.exp_().sum(dim=0)
            losses[part] = total.log() - of_target
            if not any(wanted):
                continue
            d_logits = logits.div_(total).scatter_add_(0, ids, torch.full_like(total[None], -1)).to(dtype)
            if d_hidden is not None:
                d_hidden[part] = d_logits.T @ matrix
            if d_weight is not None and d_weight.dtype == dtype:
                d_weight.addmm_(d_logits, inputs, beta=1 if number else 0)
            elif d_weight is not None:
                (d_weight.add_ if number else d_weight.copy_)(d_logits @ inputs)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=1)
        ctx.gradients = d_hidden, d_weight, d_bias
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, d_weight, d_bias), ctx.gradients = ctx.gradients, None
        if d_hidden is not None:
            d_hidden *= d_losses[:, None]
        for summed in (d_weight, d_bias):
            if summed is not None:
                # These were summed over the tokens before any token's weight was known.
                message = "The chunked LM head weights all tokens alike. Use --fast_paths false."
                torch._assert_async(d_losses.isclose(d_losses[:1], atol=0, equal_nan=True).all(), message)
                summed *= d_losses[:1].sum()
        return d_hidden, d_weight, d_bias, None, None


@torch.no_grad()
def head_is_plain(model: Any) -> bool:
    """Whether the logits are just a Linear of the last hidden state. Some models scale or cap them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or model.base_model is model:
        return False
    inputs, _ = probe_inputs(model)
    real = inputs["attention_mask"].bool()
    # Magnified, since a cap doesn't show on small logits.
    with head.register_forward_hook(lambda module, args, logits: logits * 1000):
        try:
            ours = head(model.base_model(**inputs).last_hidden_state)
            return alike(ours[real], model(**inputs).logits[real])
        except Exception:  # whatever a model raises, it means that its body can't be called alone
            return False
