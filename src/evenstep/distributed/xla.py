"""TPUs through torch_xla: tensors are lazy, and every new shape costs a compilation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.utils.checkpoint
from torch import Tensor, nn

from evenstep.distributed.backend import Backend, Rebuild, saved_buffers


class Xla(Backend):
    name = "XLA"
    lockstep = True
    fixed_shapes = True
    _on_host: nn.Module | None = None

    def place(self, module: nn.Module) -> None:
        """Moving to an XLA device unties shared weights, so tie them again."""
        slots = [(part, name, id(w)) for part in module.modules() for name, w in part._parameters.items()]
        module.to(self.accelerator.device)
        moved: dict[int, Any] = {}
        for part, name, was in slots:
            part._parameters[name] = moved.setdefault(was, part._parameters[name])

    def autocast(self) -> AbstractContextManager:
        return torch.autocast("xla", torch.bfloat16, enabled=self.precision == "bf16")

    def run_graph(self) -> None:
        torch_xla.sync()  # otherwise the graph grows with the step, and each step's is new

    def checkpointed(self, run: Callable, *args: Any) -> Any:
        # XLA would optimize torch's recomputation away. Its own needs an input with a gradient.
        if not args[0].requires_grad:
            args = (args[0].detach().requires_grad_(), *args[1:])
        return torch_xla.utils.checkpoint.checkpoint(run, *args, use_reentrant=True)

    @contextmanager
    def evaluating(self, module: nn.Module, rebuild: Rebuild, generates: bool) -> Iterator[nn.Module]:
        self.broadcast_buffers(module)
        # Decoding changes shape with every token, so it runs on a copy of the model on the host.
        yield self.whole(module, rebuild) if generates else module

    def broadcast_buffers(self, module: nn.Module) -> None:
        if self.accelerator.num_processes > 1 and (buffers := list(saved_buffers(module).values())):
            xm.collective_broadcast(buffers)
            torch_xla.sync()

    def whole(self, module: nn.Module, rebuild: Rebuild) -> nn.Module:
        self._on_host = self._on_host or rebuild()
        self._on_host.load_state_dict({name: tensor.cpu() for name, tensor in module.state_dict().items()})
        return self._on_host

    def to_save(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()  # safetensors and torch.distributed.checkpoint can't read XLA storage
