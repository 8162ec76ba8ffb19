"""A language model's head and loss on target positions only, a chunk at a time.

The logits of a whole batch are usually its largest tensor, and are copied several times. Here only one
chunk of them ever exists, and its gradient is computed while it does.

`TextTask.logits` then returns a LossWithoutLogits, which only `summed_cross_entropy` can use. So an edit
that reads the logits can't be skipped in silence: it fails in the probe below, and gets whole logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.fast.probing import Unfit, alike, probe_inputs
from evenstep.bases.lora import without_adapters
from evenstep.lib.shapes import ALIGNMENT, round_up
from evenstep.lib.tensors import IGNORED
from evenstep.task import Batch, Data

LOGITS_IN_A_CHUNK = 2**24
LOGITS_IN_A_CHUNK_OFF_THE_CPU = 2**27
UNEQUAL_WEIGHTS = "The chunked LM head weights all tokens alike. Use --fast_paths false."


def require_at_once(weights_are_alike: Tensor) -> None:
    check = torch._assert if weights_are_alike.is_mps else torch._assert_async  # MPS has it from 2.13 on
    check(weights_are_alike, UNEQUAL_WEIGHTS)


def token_losses(
    hidden: Tensor, head: nn.Linear, targets: Tensor, require: Callable[[Tensor], None] = require_at_once
) -> Tensor:
    """As `cross_entropy(head(hidden), targets, reduction="none")`, for losses that get one weight.

    Negative targets, at the end, are ignored. The backward pass tells `require` if the weights were alike.
    """
    return ChunkedLoss.apply(hidden, head.weight, head.bias, targets, torch.is_grad_enabled(), require)


def token_chunks(tokens: int, vocabulary: int, device: str) -> list[slice]:
    """One size in all batches, so freed memory fits the next: a multiple of 8, for the 16-bit kernels."""
    room = LOGITS_IN_A_CHUNK if device == "cpu" else LOGITS_IN_A_CHUNK_OFF_THE_CPU
    size = round_up(room / vocabulary, ALIGNMENT)
    return [slice(start, start + size) for start in range(0, max(tokens, 1), size)]


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


def shrinkage(hidden: Tensor, dtype: torch.dtype) -> Tensor | float:
    """What to divide each feature by, so that its sum over the tokens stays below fp16's 65,504.

    The weight's gradient is such a sum. It is made before the loss scale is known, so that can't help.
    """
    return (hidden.float().abs().sum(dim=0) / 2**15).clamp(min=1) if dtype == torch.float16 else 1.0


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        targets: Tensor,
        training: bool,
        require: Callable,
    ) -> Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        matrix, ctx.shrinkage, ctx.counted = weight.to(dtype), shrinkage(hidden, dtype), targets >= 0
        losses, d_hidden, d_weight, d_bias = [], [], None, None

        for part in token_chunks(len(targets), len(weight), device):
            # A column for each token: MKL computes this product faster than its transpose.
            logits = (matrix @ hidden[part].to(dtype).T).float()
            if bias is not None:
                logits += bias[:, None]
            ids, counted = targets[None, part].clamp(min=0), ctx.counted[None, part].float()
            of_target = logits.sub_(logits.amax(dim=0)).gather(0, ids)
            total = logits.exp_().sum(dim=0)
            losses.append(((total.log() - of_target) * counted)[0])
            if any(wanted):  # turn the logits into their own gradient, in place
                logits = logits.mul_(counted / total).scatter_add_(0, ids, -counted).to(dtype)
            if wanted[0]:
                d_hidden.append((logits.T @ matrix).float())
            if wanted[1]:
                d_weight = add_product(d_weight, logits, (hidden[part] / ctx.shrinkage).to(dtype))
            if wanted[2]:
                d_bias = logits.sum(dim=1, dtype=torch.float32) + (0 if d_bias is None else d_bias)
            del logits  # before the next chunk's are made
        ctx.gradients, ctx.require = (torch.cat(d_hidden) if d_hidden else None, d_weight, d_bias), require
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, d_weight, d_bias), ctx.gradients = ctx.gradients, None
        if d_hidden is not None:
            d_hidden *= d_losses[:, None]
        if d_weight is not None or d_bias is not None:
            # These were summed over the tokens before any token's weight was known.
            differs = (d_losses - d_losses[:1]).abs() > 1e-5 * d_losses[:1].abs()
            ctx.require(~(differs & ctx.counted).any())
        for summed, shrunk_by in ((d_weight, ctx.shrinkage), (d_bias, 1)):
            if summed is not None:
                summed *= d_losses[:1].sum() * shrunk_by
        return d_hidden, d_weight, d_bias, None, None, None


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


@dataclass
class LossWithoutLogits:
    """If your code meets one of these in place of logits, set `may_chunk_logits = False` on the task."""

    labels: Tensor
    losses: Tensor

    def loss_for(self, labels: Tensor, smoothing: float) -> Tensor:
        if labels is not self.labels or smoothing:
            raise RuntimeError("The chunked head takes only the batch's own labels. Use --fast_paths false.")
        return self.losses


@dataclass
class ChunkedHead:
    run: Callable
    """The task's `run`."""
    require: Callable[[Tensor], None]

    def __call__(self, model: nn.Module, batch: Batch) -> LossWithoutLogits:
        labels, where, inner = batch["labels"], batch["predicting"], without_adapters(model)
        hidden = self.run(inner.base_model, batch, use_cache=False).last_hidden_state.flatten(0, 1)
        head = inner.get_output_embeddings()
        losses = token_losses(hidden.index_select(0, where), head, batch["predicted"], self.require)
        losses = losses.new_zeros(labels.numel()).index_add(0, where, losses)
        return LossWithoutLogits(labels, losses.view_as(labels).sum(dim=1))


def predicting(labels: Tensor, size: int | None = None) -> Batch:
    """The positions that predict a target, and those targets, padded to `size` or to a multiple of 8."""
    where = torch.nonzero(labels.flatten() != IGNORED)[:, 0]
    room = (0, round_up(size or len(where), ALIGNMENT) - len(where))
    targets = functional.pad(labels.flatten()[where], room, value=IGNORED)
    return {"predicting": functional.pad(where, room), "predicted": targets}


def require_plain_cross_entropy(task: Any, model: nn.Module, example: Data) -> None:
    """Raises Unfit unless the task hands the chunked head's loss on untouched. The model isn't run."""
    declaring = next(kind for kind in type(task).__mro__ if "may_chunk_logits" in vars(kind))
    for name in ("forward", "loss"):
        if getattr(type(task), name) is not getattr(declaring, name):
            raise Unfit(f"the task has a `{name}` of its own, which gets whole logits")
    batch = task.collate([example], None) | {"predicting": None}
    stand_in = LossWithoutLogits(batch["labels"], torch.zeros(1))
    task.fast_paths.chunked_head = lambda model, batch: stand_in
    new_tokens, task.config.max_new_tokens = task.config.max_new_tokens, 0  # so that `predict` is quick
    try:
        is_untouched = all(hands_on(task, model.train(mode), batch, stand_in) for mode in (True, False))
    except (AttributeError, TypeError, RuntimeError):
        is_untouched = False
    finally:
        task.fast_paths.chunked_head, task.config.max_new_tokens = None, new_tokens
    if not is_untouched:
        raise Unfit("the task needs more of the logits than their cross-entropy")


def hands_on(task: Any, model: nn.Module, batch: Batch, stand_in: LossWithoutLogits) -> bool:
    versions = stand_in.labels._version, stand_in.losses._version  # which count changes in place
    with torch.set_grad_enabled(model.training):
        output = task.forward(model, batch)
        if output is not stand_in or task.loss(output, batch) is not stand_in.losses:
            return False
    if not model.training:
        task.predict(model, output, batch)
    return versions == (stand_in.labels._version, stand_in.losses._version)
