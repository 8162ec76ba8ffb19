"""A task's model and its loss as one module, so that both pass through DDP's and FSDP's forward.

train.py's `model(inputs, size)` is `TaskModule.forward`, which calls the task's `forward` and `loss`.
"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.data.splits import Split
from evenstep.dependence import find_dependence
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone
from evenstep.distributed.process import is_on
from evenstep.errors import UserError, listing
from evenstep.fast.frozen import computing_in_float32
from evenstep.layers import batch_norms, normalize_any_batch, set_dropout
from evenstep.storage import digest, model_source
from evenstep.tasks.base import Batch, Conditions, Task
from evenstep.tasks.shared.overriding import overrides
from evenstep.tasks.shared.pretrained import Pretrained

Losses = dict[str, Tensor]
"""Each example's loss, summed over its targets. A task with one loss has it under the name ""."""


class TaskModule(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model
        self.frozen_digest: str | None = None

    def forward(self, batch: Batch | None, size: int, predict: bool = False) -> Any:
        """The losses of a micro-batch of `size` examples; with `predict`, also their predictions."""
        if batch is None:  # see `all_reduce_gradients`
            return 0 * min((w for w in self.parameters() if w.grad is not None), key=Tensor.numel).sum()
        if not predict:
            return self.losses(batch, size)
        output, losses = self.run(batch, size)
        predictions = self.task.predict(self.model, output, batch)
        for value in predictions.values() if isinstance(predictions, dict) else [predictions]:
            refuse_other_shape(value, size, "predict")
        return losses, predictions

    def losses(self, batch: Batch, size: int) -> Losses:
        return self.run(batch, size)[1]

    def run(self, batch: Batch, size: int) -> tuple[Any, Losses]:
        aux_loss = self.task.model_aux_loss  # such as a router's
        with aux_loss(self.model, batch) if aux_loss else nullcontext({}) as added_by_model:
            output = self.task.forward(self.model, batch)
        return output, named(self.task.loss(output, batch), size) | added_by_model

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


def build_module(task: Task, backend: Backend, train: Split | None, held_out: Split | None) -> TaskModule:
    """With the fast paths that suit it, and ready for an optimizer and for `accelerator.prepare`."""
    task.frozen_type = backend.frozen_type
    config, module, accelerator = task.config, build_on_cpu(task), backend.accelerator
    if task.untrained and not train:
        raise UserError(
            f"{config.model} has no weights for {listing(task.untrained)}, so its scores would be random. "
            "Train it first, or check --task and --labels."
        )
    if train and accelerator.is_main_process and not isinstance(task, Pretrained):  # whose files tell
        frozen = (
            weight.detach().cpu().float().numpy()
            for weight in module.parameters()
            if not weight.requires_grad
        )
        module.frozen_digest = digest(list(map(digest, frozen)))
    fits_shapes = not backend.fixed_shapes or overrides(task, "fit_fast_paths")
    if config.fast_paths and fits_shapes and not config.torch_compile:
        recomputes = config.gradient_checkpointing or is_on("FSDP_ACTIVATION_CHECKPOINTING")
        device = accelerator.device
        add_fast_paths(module, Conditions(device.type == "cpu", recomputes, backend.fixed_shapes, device))
    if not (backend.sharded or backend.fixed_shapes):  # else the model may not fit, or each shape compiles
        module.to(accelerator.device)
    dependence = find_dependence(module, train, held_out)  # which may turn packing off
    found = dependence, task.packs, task.fast_paths
    task.dependence, task.packs, task.fast_paths = from_everyone(accelerator, found)[0]  # all must plan alike
    if config.gradient_checkpointing:
        backend.recompute_activations(module)
    if config.torch_compile:
        module.losses = torch.compile(module.losses, dynamic=False)  # type: ignore[method-assign]
    backend.place(module)
    return module


def add_fast_paths(module: TaskModule, conditions: Conditions) -> None:
    with computing_in_float32(module):
        module.task.speed_up(module.eval().model, conditions)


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
    for norm in batch_norms(model):
        norm.forward = partial(normalize_any_batch, norm, norm.forward)  # type: ignore[method-assign]
    if task.config.model:
        task.restore(model, Path(model_source(task.config.model)))
    freeze(model, task.config.freeze or ())
    if task.config.dropout is not None:
        set_dropout(model, task.config.dropout)
    return TaskModule(task, model)


def freeze(model: nn.Module, prefixes: Sequence[str]) -> None:
    """A prefix doesn't end inside a number, so `layer.1` leaves `layer.10` alone. It may omit peft's own."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for prefix in prefixes:
        start = re.compile(rf"(base_model\.model\.)?{re.escape(prefix)}(?!(?<=\d)\d)")
        if not (names := list(filter(start.match, weights))):
            known = dict.fromkeys(".".join(name.split(".")[: prefix.count(".") + 2]) for name in weights)
            raise UserError(
                f"--freeze {prefix} starts no parameter's name. They start with {listing(known)}."
            )
        for name in names:
            weights[name].requires_grad_(False)
