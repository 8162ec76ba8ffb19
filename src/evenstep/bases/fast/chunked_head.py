"""A language model's loss without its whole logits, for a task that needs nothing else of them.

`TextTask.logits` then returns a LossWithoutLogits, which only `summed_cross_entropy` can use. So an edit
that reads the logits can't be skipped in silence: it fails in the probe below, and gets whole logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.fast.lm_head import UNEQUAL_WEIGHTS, require_at_once, token_losses
from evenstep.bases.fast.probing import Unfit
from evenstep.bases.lora import without_adapters
from evenstep.lib.shapes import ALIGNMENT, round_up
from evenstep.lib.tensors import IGNORED
from evenstep.task import Batch, Data


@dataclass
class LossWithoutLogits:
    """If your code meets one of these in place of logits, set `may_chunk_logits = False` on the task."""

    labels: Tensor
    losses: Tensor

    def loss_for(self, labels: Tensor) -> Tensor:
        if labels is not self.labels:
            raise RuntimeError("The chunked head takes only the batch's own labels. Use --fast_paths false.")
        return self.losses


@dataclass
class ChunkedHead:
    run: Callable
    """The task's `run`."""
    fixed_shapes: bool
    unread: list[Tensor] = field(default_factory=list)
    """Checks that a TPU has yet to answer. Reading one at once would break its graph in two."""

    def __call__(self, model: nn.Module, batch: Batch) -> LossWithoutLogits:
        while self.unread:
            if not self.unread.pop():
                raise RuntimeError(UNEQUAL_WEIGHTS)
        labels, where, inner = batch["labels"], batch["predicting"], without_adapters(model)
        hidden = self.run(inner.base_model, batch, use_cache=False).last_hidden_state.flatten(0, 1)
        head = inner.get_output_embeddings()
        require = self.unread.append if self.fixed_shapes else require_at_once
        losses = token_losses(hidden.index_select(0, where), head, batch["predicted"], require)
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
