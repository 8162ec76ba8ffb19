"""Next-token prediction: its labels, and the chunked head that stands in for the plain loss.

An example has `input_ids`, and `is_target` unless every token but the first is a target.
"""

import dis
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.fast.frozen import computing_in_float32
from evenstep.fast.lm_head import UNEQUAL_WEIGHTS, probe_head, require_at_once, token_losses
from evenstep.fast.probing import Unfit, left_as_found, probe_inputs, trying
from evenstep.ladder import ALIGNMENT, Shape, round_up
from evenstep.tasks.base import IGNORED, Batch, Data, pad
from evenstep.tasks.shared.lora import without_adapters
from evenstep.tasks.shared.model_files import only_errors_logged


def next_token_labels(batch: Batch, examples: list[Data], length: int | None) -> Tensor:
    """Position i predicts token i + 1. Masked by position, since the pad token may be the end token."""
    is_target = pad([targets_of(example) for example in examples], 0, length).bool()
    labels = batch["inputs"]["input_ids"].masked_fill(~is_target, IGNORED)
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def targets_of(example: Data) -> list[bool]:
    return example.get("is_target") or [False] + [True] * (len(example["input_ids"]) - 1)


def sees_later_tokens(model: nn.Module) -> bool:
    """Whether a change to the last tokens moves the logits of the first ones."""
    ids = probe_inputs(model)[0]["input_ids"][:1]
    logits = []
    for tokens in (ids, torch.cat([ids[:, :4], ids[:, 4:] + 1], dim=1)):
        with left_as_found(model), computing_in_float32(model.eval()), only_errors_logged():
            logits.append(model(input_ids=tokens, attention_mask=torch.ones_like(ids)).logits[:, :4])
    return bool((logits[0] - logits[1]).abs().max() > 2e-5 * logits[0].abs().max())


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


class Unedited:
    """What the chunked head computes. A task's own methods are compared with these."""

    def forward(self: Any, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)

    def loss(self: Any, logits: Tensor, batch: Batch) -> Tensor:
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(dim=1)

    def predict(self: Any, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return torch.stack([self.loss(logits, batch), (batch["labels"] != IGNORED).sum(dim=1).float()], dim=1)


def use_chunked_head(task: Any, model: nn.Module) -> None:
    """Compute the loss without ever making whole logits, if that gives what the task's own methods would.

    Their code is compared, because trying them on a few tokens would miss, say, a weight for a rare one.
    """
    with trying("the chunked head", task.fast_paths, model):
        for name in ("forward", "loss", "predict"):
            if is_edited(type(task), name):
                raise Unfit(f"the task has a `{name}` of its own, which gets whole logits")
        if task.model_aux_loss:
            raise Unfit("the model's own loss needs whole logits")
        probe_head(without_adapters(model), lambda inputs: task.logits(model, {"inputs": inputs}))
        head = ChunkedHead(task)
        for name in ("collate", "fit_fast_paths", "forward", "loss"):
            setattr(task, name, getattr(head, name))


def is_edited(task: type, name: str) -> bool:
    """Comments and docstrings don't count. Any `predict` will do that never uses its logits."""

    def code(method: Callable) -> list[tuple[str, str]]:
        return [(step.opname, repr(step.argval)) for step in dis.get_instructions(method)]

    method = getattr(task, name)
    ignores_logits = name == "predict" and method.__code__.co_varnames[2:3] == ("logits",)
    ignores_logits = ignores_logits and "'logits'" not in str(code(method))
    return not ignores_logits and code(method) != code(getattr(Unedited, name))


class LossesWithoutLogits(NamedTuple):
    losses: Tensor


@dataclass
class ChunkedHead:
    task: Any
    unread: list[Tensor] = field(default_factory=list)
    """Checks that a TPU has yet to answer. To read one at once would cut its graph in two."""

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = type(self.task).collate(self.task, examples, length)
        return batch | predicting(batch["labels"])

    def fit_fast_paths(self, batch: Batch, shape: Shape, real: int) -> Batch:
        """Filler has another weight, so its targets are left out."""
        batch = type(self.task).fit_fast_paths(self.task, batch, shape, real)
        size = self.task.packed_size(batch) or batch["labels"].numel()
        return batch | predicting(batch["labels"][:real], size)

    def forward(self, model: nn.Module, batch: Batch) -> LossesWithoutLogits:
        while self.unread:
            if not self.unread.pop():
                raise RuntimeError(UNEQUAL_WEIGHTS)
        labels, where, inner = batch["labels"], batch["predicting"], without_adapters(model)
        hidden = self.task.run(inner.base_model, batch, use_cache=False).last_hidden_state.flatten(0, 1)
        head = inner.get_output_embeddings()
        require = self.unread.append if self.task.fixed_shapes else require_at_once
        losses = token_losses(hidden.index_select(0, where), head, batch["predicted"], require)
        losses = losses.new_zeros(labels.numel()).index_add(0, where, losses)
        return LossesWithoutLogits(losses.view_as(labels).sum(dim=1))

    def loss(self, output: LossesWithoutLogits, batch: Batch) -> Tensor:
        return output.losses


def predicting(labels: Tensor, size: int | None = None) -> Batch:
    """The positions that predict a target, and those targets, padded to `size` or to a multiple of 8."""
    where = torch.nonzero(labels.flatten() != IGNORED)[:, 0]
    room = (0, round_up(size or len(where), ALIGNMENT) - len(where))
    targets = functional.pad(labels.flatten()[where], room, value=IGNORED)
    return {"predicting": functional.pad(where, room), "predicted": targets}
