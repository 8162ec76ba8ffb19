"""A task's model and its loss as one module, so that both pass through DDP's and FSDP's forward.

train.py's `model(inputs, size)` is `TaskModule.forward`, which calls the task's `forward` and `loss`.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel

from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone
from evenstep.distributed.process import is_on
from evenstep.errors import UserError
from evenstep.fast.frozen import computing_in_float32
from evenstep.storage import model_source
from evenstep.tasks.base import Batch, Conditions, Task

Losses = dict[str, Tensor]
"""Each example's loss, summed over its targets. A task with one loss has it under the name ""."""


class TaskModule(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Batch | None, size: int, predict: bool = False) -> Any:
        """The losses of a micro-batch of `size` examples; with `predict`, also their predictions."""
        if batch is None:  # see `all_reduce_gradients`
            return 0 * min((w for w in self.parameters() if w.grad is not None), key=Tensor.numel).sum()
        if not predict:
            return self.losses(batch, size)
        output = self.task.forward(self.model, batch)
        predictions = self.task.predict(self.model, output, batch)
        refuse_other_shape(predictions, size, "predict")
        return named(self.task.loss(output, batch), size), predictions.detach()

    def losses(self, batch: Batch, size: int) -> Losses:
        return named(self.task.loss(self.task.forward(self.model, batch), batch), size)

    def rebuild(self) -> "TaskModule":
        return build_on_cpu(self.task)


def all_reduce_gradients(model: nn.Module) -> None:
    """Have DDP average what was accumulated under `no_sync`, by a pass that adds 0 and needs no memory."""
    if any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        model(None, 0).backward()


def named(loss: Tensor | Losses, size: int) -> Losses:
    losses = loss if isinstance(loss, dict) else {"": loss}
    for value in losses.values():
        refuse_other_shape(value, size, "loss")
    return {name: value.float() for name, value in losses.items()}


def refuse_other_shape(value: Any, size: int, method: str) -> None:
    shape = tuple(value.shape) if isinstance(value, Tensor) else None
    if shape is None or (shape if method == "loss" else shape[:1]) != (size,):
        found = type(value).__name__ if shape is None else f"shape {shape}"
        raise UserError(
            f"The task's `{method}` must return a tensor with one entry for each of the {size} examples, "
            f"but returned {found}. train.py --check finds out why."
        )


def build_module(task: Task, backend: Backend) -> TaskModule:
    """With the fast paths that suit it, and ready for an optimizer and for `accelerator.prepare`."""
    task.frozen_type = backend.frozen_type
    config, module, accelerator = task.config, build_on_cpu(task), backend.accelerator
    if config.fast_paths and not (backend.fixed_shapes or config.torch_compile):
        recomputes = config.gradient_checkpointing or is_on("FSDP_ACTIVATION_CHECKPOINTING")
        with computing_in_float32(module):
            task.speed_up(module.eval().model, Conditions(accelerator.device.type == "cpu", recomputes))
    task.packs = all(from_everyone(accelerator, task.packs))  # all processes must plan alike
    if config.gradient_checkpointing:
        backend.recompute_activations(module)
    if config.torch_compile:
        module.losses = torch.compile(module.losses, dynamic=False)  # type: ignore[method-assign]
    backend.place(module)
    return module


def build_on_cpu(task: Task) -> TaskModule:
    """The weights are the same on every process, since all draw from the same seed."""
    torch.manual_seed(task.config.seed)
    model = task.build_model()
    for part in model.modules():
        if isinstance(part, nn.DataParallel | DistributedDataParallel):
            raise UserError(
                f"The model is already wrapped in nn.{type(part).__name__}, which returns a loss for each "
                "GPU and fights with the launcher's processes. Return the plain model from `build_model`."
            )
        if isinstance(part, _BatchNorm):
            part.forward = partial(normalize_any_batch, part, part.forward)  # type: ignore[method-assign]
    if task.config.model:
        task.restore(model, Path(model_source(task.config.model)))
    if task.config.dropout is not None:
        set_dropout(model, task.config.dropout)
    return TaskModule(task, model)


def set_dropout(model: nn.Module, rate: float) -> None:
    """Attention often keeps its rate as a plain number, on the module or on its config."""
    for part in model.modules():
        if isinstance(part, _DropoutNd):
            part.p = rate
        for owner in (part, getattr(part, "config", None)):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                drops_layers = rate == 0 and re.search(r"layerdrop|drop_prob|drop_path", name)
                if type(value) in (int, float) and (re.search(r"dropout|pdrop", name) or drops_layers):
                    setattr(owner, name, rate)


def normalize_any_batch(norm: _BatchNorm, plain: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """One row with a 1x1 feature map has no statistics, and would crash. It gets the running ones."""
    if not norm.training or values.numel() > values.shape[1]:
        return plain(values)
    # Copies, since the next micro-batch updates the statistics in place.
    mean, variance = (None if x is None else x.clone() for x in (norm.running_mean, norm.running_var))
    return nn.functional.batch_norm(values, mean, variance, norm.weight, norm.bias, eps=norm.eps)


def train_mode(module: nn.Module) -> None:
    """As `module.train()`, except that BatchNorm with frozen weights keeps its statistics frozen too."""
    module.train()
    for part in module.modules():
        if isinstance(part, _BatchNorm) and part.affine and not part.weight.requires_grad:
            part.eval()


def remember_buffers(module: nn.Module) -> Callable[[], None]:
    """Returns a function that restores BatchNorm's statistics, for a step that is retried or skipped."""
    norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
    kept = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]

    def restore() -> None:
        for buffer, value in kept:
            buffer.copy_(value)

    return restore
