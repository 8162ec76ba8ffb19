"""A task's model and its loss as one module, so that both pass through DDP's and FSDP's forward.

train.py's `model(inputs, size)` is `TaskModule.forward`, which calls the task's `forward` and `loss`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.engine.randomness.draws import Layout
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import CROSS_ENTROPY, FastPaths, extensions_of
from evenstep.lib.layers import batch_norms
from evenstep.task import Batch, Task

Losses = dict[str, Tensor]
"""Each example's loss, summed over its targets. A task with one loss has it under the name ""."""


@dataclass
class Dependence:
    """The ways in which a result depends on how a batch is split. dependence.py probes for them."""

    layout: Layout = field(default_factory=Layout)
    """The draws that are keyed by example, and so don't depend on it."""

    unkeyed: bool = False
    """Whether there are others."""

    batch_norm: bool = False
    coupling: bool = False
    """Whether an example's loss depends on the other examples of its micro-batch."""

    padding: bool = False
    """Whether it depends on their lengths."""

    other: str | None = None
    """A cause that virtual devices can't remove."""

    @property
    def mixes(self) -> bool:
        return self.batch_norm or self.coupling

    @property
    def avoids_padding(self) -> bool:
        """Whether micro-batches keep to one length. Examples that mix must stay together."""
        return self.padding and not self.mixes


class TaskModule(nn.Module):
    def __init__(self, task: Task, model: nn.Module, build_again: Callable[..., "TaskModule"]) -> None:
        super().__init__()
        self.task, self.model, self.build_again = task, model, build_again
        self.companion: nn.Module | None = None
        # What `build_module` finds out:
        self.fast_paths = FastPaths()
        self.dependence = {training: Dependence() for training in (True, False)}
        self.frozen_digest: str | None = None
        self.recomputes = False
        # As `train` last found them:
        self.parts: list[nn.Module] = []
        self.norms: Sequence[nn.Module] = []
        self.modes_in_training: list[bool] | None = None

    def train(self, mode: bool = True) -> Self:
        """BatchNorm with frozen weights keeps its statistics frozen too."""
        if mode and self.modes_in_training == self.modes():  # a walk takes milliseconds, while a GPU is idle
            return self
        super().train(mode)
        if self.companion is not None:
            self.companion.eval()
        self.parts, self.norms = list(self.modules()), batch_norms(self)
        for norm in filter(is_frozen, self.norms):
            norm.eval()
        self.modes_in_training = self.modes() if mode else None
        return self

    def modes(self) -> list[bool]:
        return [*(part.training for part in self.parts), *map(is_frozen, self.norms)]

    def forward(self, batch: Batch | None, size: int, predict: bool = False) -> Any:
        """The losses of a micro-batch of `size` examples; with `predict`, also their predictions."""
        if batch is None:  # see `all_reduce_gradients`
            return 0 * min((w for w in self.parameters() if w.grad is not None), key=Tensor.numel).sum()
        if not predict:
            return self.losses(batch, size)
        output, losses = self.run(batch := self.with_companion(batch), size)
        predictions = self.task.predict(self.model, output, batch)
        for value in predictions.values() if isinstance(predictions, dict) else [predictions]:
            refuse_other_shape(value, size, "predict")
        plain = extensions_of(self.task).loss_for_perplexity(self.model, output, batch)
        if plain is not None and len(plain) == size:
            losses[CROSS_ENTROPY] = plain
        return losses, predictions

    def losses(self, batch: Batch, size: int) -> Losses:
        return self.run(batch, size)[1]

    def with_companion(self, batch: Batch) -> Batch:
        return (
            batch if self.companion is None or "companion" in batch else batch | {"companion": self.companion}
        )

    def run(self, batch: Batch, size: int) -> tuple[Any, Losses]:
        batch, extensions = self.with_companion(batch), extensions_of(self.task)
        aux_loss = extensions.model_aux_loss  # such as a router's
        with aux_loss(self.model, batch) if aux_loss else nullcontext() as added_by_model:
            output = self.task.forward(self.model, batch)
        if not extensions.has_targets(batch):
            return output, {"": torch.zeros(size, device=next(self.parameters()).device)}
        return output, named(self.task.loss(output, batch), size) | (added_by_model or {})

    def rebuild(self, *, with_companion: bool) -> "TaskModule":
        """A module like this one, with new weights, on the CPU."""
        module = self.build_again(with_companion=with_companion)
        module.fast_paths, module.dependence = self.fast_paths, self.dependence
        return module


def is_frozen(norm: Any) -> bool:
    return norm.affine and not norm.weight.requires_grad


def all_reduce_gradients(model: nn.Module) -> None:
    """Have DDP average what was accumulated under `no_sync`, by a pass that adds 0 and needs no memory."""
    if any(isinstance(part, DistributedDataParallel) for part in (model, *model.children())):  # if compiled
        model(None, 0).backward()


def named(loss: Tensor | Losses, size: int) -> Losses:
    losses = loss if isinstance(loss, dict) else {"": loss}
    for value in losses.values():
        refuse_other_shape(value, size, "loss")
    return {name: value.float() for name, value in losses.items()}


def by_example(predictions: Tensor | dict[str, Tensor]) -> list[Any]:
    """What a task's `predict` returned, as plain values."""
    if isinstance(predictions, Tensor):
        return predictions.tolist()
    return [dict(zip(predictions, values)) for values in zip(*map(Tensor.tolist, predictions.values()))]


def refuse_other_shape(value: Any, size: int, method: str) -> None:
    shape = tuple(value.shape) if isinstance(value, Tensor) else None
    if shape is None or (shape if method == "loss" else shape[:1]) != (size,):
        found = type(value).__name__ if shape is None else f"shape {shape}"
        raise UserError(
            f"The task's `{method}` must return a tensor with one entry for each of the {size} examples, "
            f"but returned {found}. train.py --check finds out why."
        )
