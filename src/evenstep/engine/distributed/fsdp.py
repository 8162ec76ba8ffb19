"""FSDP2: every process holds a part of each layer, so all of them run each layer together."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, compare_versions
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.rounding import gather_in, rounded_anyway, rounding_again_in_backward
from evenstep.lib.errors import UserError
from evenstep.lib.layers import frozen_type, layers_of, remember_ties


class Fsdp(Backend):
    name = "FSDP2"
    lockstep = True
    sharded = True

    def __init__(self, accelerator: Accelerator, precision: str) -> None:
        super().__init__(accelerator, precision)
        self.plugin = plugin = accelerator.state.fsdp_plugin
        plugin.mixed_precision_policy = MixedPrecisionPolicy()  # rounding.py takes its place
        # Accelerate's checkpointing would recompute with other dropout masks: see `recompute_activations`.
        plugin.activation_checkpointing = False
        if compare_versions("accelerate", "<", "1.16"):  # it fails to send a buffer, such as BatchNorm's
            plugin.cpu_ram_efficient_loading = False
        self.is_sent_weights = plugin.cpu_ram_efficient_loading and not accelerator.is_main_process
        self.reshards = bool(plugin.reshard_after_forward)
        self.offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy)

    def place(self, module: Any) -> None:
        # Accelerate looks for both on the outermost module. Without them it silently makes a single unit,
        # and unties the weights as it sends them.
        module._no_split_modules = sorted({type(layer).__name__ for layer in layers_of(module)})
        module.tie_weights = remember_ties(module)
        if self.plugin.cpu_ram_efficient_loading:
            self.make_room(module)

    def make_room(self, module: nn.Module) -> None:
        """The other processes have only mapped the model's files. `prepare` sends them the weights."""
        of_main: list[Any] = [[weight.dtype for weight in module.parameters()], list(module.buffers())]
        dist.broadcast_object_list(of_main, src=0)
        if self.is_sent_weights:
            for weight, dtype in zip(module.parameters(), of_main[0], strict=True):
                weight.data = torch.empty_like(weight, dtype=dtype)  # never written, so it takes no memory
            for buffer, sent in zip(module.buffers(), of_main[1], strict=True):
                buffer.data = sent

    def finish_preparing(self, model: nn.Module) -> None:
        layers = layers_of(model)
        if not layers or not all(isinstance(layer, FSDPModule) for layer in layers):
            raise UserError(
                "FSDP did not shard the model layer by layer, and would save no memory. Keep the layers in "
                "an nn.ModuleList, and set fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP."
            )
        if self.precision != "no" and not self.offloads:
            for weight in rounded_anyway(layers):
                # FSDP replaces a shard that it must pad or offload, and would forget this on some processes.
                if len(weight) % self.accelerator.num_processes == 0:
                    gather_in(frozen_type(self.precision), weight)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Under FSDP2, `accelerator.prepare` adds none. Its cache would keep every weight that it rounds."""
        with (
            self.accelerator.autocast(AutocastKwargs(cache_enabled=not self.reshards)),
            nullcontext() if self.precision == "no" else rounding_again_in_backward(),
        ):
            yield

    def prepare_to_evaluate(self, module: nn.Module) -> None:
        # Older Accelerate shards a model only together with an optimizer. This one is never stepped.
        model, _ = self.accelerator.prepare(module, torch.optim.SGD(module.parameters()))
        self.finish_preparing(model)

    @contextmanager
    def evaluating(self, module: Any) -> Iterator[Any]:
        self.broadcast_buffers(module)
        units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]

        def set_resharding(reshards: bool) -> None:
            self.reshards = reshards
            for layer in units[1:]:
                layer.set_reshard_after_forward(reshards, recurse=False)

        # Processes decode for different numbers of tokens. The loss's forward pass gathers each layer
        # together, and if the layers then stay whole, decoding needs no collective.
        as_configured = self.reshards
        set_resharding(as_configured and not module.task.generates)
        yield module
        set_resharding(as_configured)
        for unit in units:  # only a backward pass would reshard the root
            unit.reshard()

    def whole(self, module: Any) -> nn.Module:
        return self.copy_on_host(module)

    def gathered(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
