"""FSDP2: every process holds a part of each layer, so all of them run each layer together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from evenstep.engine.distributed.backend import Backend, layers_of
from evenstep.lib.errors import UserError


class Fsdp(Backend):
    name = "FSDP2"
    lockstep = True
    sharded = True

    def place(self, module: nn.Module) -> None:
        # Accelerate looks for this on the outermost module, and without it silently makes a single unit.
        names = sorted({type(layer).__name__ for layer in layers_of(module)})
        module._no_split_modules = names  # type: ignore[assignment]
        # Accelerate's policy would round the labels, BatchNorm's weights and the gradients' sum to 16 bits.
        self.accelerator.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()
        # Its checkpointing would recompute with other dropout masks, so `recompute_activations` does it.
        self.accelerator.state.fsdp_plugin.activation_checkpointing = False

    def autocast(self) -> AbstractContextManager:
        return self.accelerator.autocast()  # under FSDP2, `accelerator.prepare` adds none

    def finish_preparing(self, model: nn.Module) -> None:
        layers = layers_of(model)
        if not layers or not all(isinstance(layer, FSDPModule) for layer in layers):
            raise UserError(
                "FSDP did not shard the model layer by layer, and would save no memory. Keep the layers in "
                "an nn.ModuleList, and set fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP."
            )

    def prepare_to_evaluate(self, module: nn.Module) -> None:
        # Older Accelerate shards a model only together with an optimizer. This one is never stepped.
        model, _ = self.accelerator.prepare(module, torch.optim.SGD(module.parameters()))
        self.finish_preparing(model)

    def read(self, value: Tensor) -> float:
        # Accelerate 1.14 returns the norm as a DTensor, whose `item` is that of this process's shard alone.
        return (value.full_tensor() if isinstance(value, DTensor) else value).item()

    @contextmanager
    def evaluating(self, module: Any) -> Iterator[Any]:
        self.broadcast_buffers(module)
        units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
        # Processes decode for different numbers of tokens. The loss's forward pass gathers each layer
        # together, and if the layers then stay whole, decoding needs no collective.
        stay_whole = units[1:] if module.task.generates else []
        for layer in stay_whole:
            layer.set_reshard_after_forward(False, recurse=False)
        yield module
        as_configured = bool(self.accelerator.state.fsdp_plugin.reshard_after_forward)
        for layer in stay_whole:
            layer.set_reshard_after_forward(as_configured, recurse=False)
        for unit in units:  # only a backward pass would reshard the root
            unit.reshard()

    def whole(self, module: Any) -> nn.Module:
        plain = module.rebuild(with_companion=False) if self.accelerator.is_main_process else module
        targets = plain.model.state_dict()
        for name, tensor in module.model.state_dict().items():
            full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.accelerator.is_main_process:
                targets[name].copy_(full)
        return plain
