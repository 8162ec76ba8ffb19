"""TPUs through torch_xla: tensors are lazy, and every new shape costs a compilation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.utils.checkpoint
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from evenstep.engine.distributed.backend import USUAL_MEMORY, Backend, saved_buffers
from evenstep.engine.distributed.taking_back import TentativeStep
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import DECODING
from evenstep.lib.layers import remember_ties


def attention_in_bf16(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """XLA's autocast has no rule for attention, which refuses a Llama's float32 keys beside bf16 values."""
    with torch.autocast("xla", enabled=False):
        rounded = (tensor.bfloat16() for tensor in (query, key, value))
        return torch.ops.aten.scaled_dot_product_attention(*rounded, *args, **kwargs)


AUTOCAST_RULES = torch.library.Library("aten", "IMPL")
AUTOCAST_RULES.impl("scaled_dot_product_attention", attention_in_bf16, "AutocastXLA", allow_override=True)


def unread_mask(*args: Any, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
    """transformers reads a mask, and drops it if nothing is padded. That costs a wait and a second graph."""
    if attention_mask is not None and attention_mask.device.type == "xla":
        kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(*args, attention_mask=attention_mask, **kwargs)


@contextmanager
def xla_settings(in_float32: bool) -> Iterator[None]:
    """For the whole process, until the job ends."""

    def choose(precision: str, mask_maker: Callable) -> None:
        AttentionMaskInterface.register("sdpa", mask_maker)
        if torch_xla.backends.get_mat_mul_precision() != precision:
            torch_xla.backends.logger.setLevel(logging.ERROR)  # it takes the first call for a second
            torch_xla.backends.set_mat_mul_precision(precision)

    before = torch_xla.backends.get_mat_mul_precision(), AttentionMaskInterface()["sdpa"]
    # By default a TPU rounds float32 to bf16 before each product.
    choose("highest" if in_float32 else "default", unread_mask)
    try:
        yield
    finally:
        choose(*before)


def run_graph_without_drawing() -> None:
    """A sync moves the random state on. Inside a micro-batch, that would be taken for a draw by the task."""
    state = xm.get_rng_state()
    torch_xla.sync()
    xm.set_rng_state(state)


class Xla(Backend):
    name = "XLA"
    lockstep = True
    _on_host: Any = None

    def __init__(self, accelerator: Accelerator, precision: str) -> None:
        super().__init__(accelerator, precision)
        if (count := torch_xla.runtime.addressable_device_count()) > 1:
            raise UserError(
                f"This process has {count} XLA devices, and must have one. Start a process for each with "
                "accelerate launch --config_file accelerate_configs/tpu.yaml, or with notebook_launcher. "
                "TPU v2 and v3, whose chips have two devices, are not supported."
            )

    def memory(self) -> float:
        try:
            return xm.get_memory_info(self.accelerator.device)["bytes_limit"]
        except RuntimeError:  # XLA's CPU device doesn't tell
            return USUAL_MEMORY

    def place(self, module: nn.Module) -> None:
        tie_again = remember_ties(module)
        module.to(self.accelerator.device)
        tie_again()
        # Of transformers' ways to run a mixture of experts, only this one has fixed shapes and works here.
        for model in (part for part in module.modules() if isinstance(part, PreTrainedModel)):
            model.set_experts_implementation("batched_mm")

    def autocast(self) -> AbstractContextManager:
        return torch.autocast("xla", torch.bfloat16, enabled=self.precision == "bf16")

    def run_graph(self) -> None:
        torch_xla.sync()  # otherwise the graph grows with the step, and each step's is new

    def read_all(self, values: dict[str, Any]) -> dict[str, Any]:
        self.run_graph()
        return super().read_all(xm._maybe_convert_to_cpu(values))  # in one transfer, as `xm.save` does

    def seed_device(self, seed: int) -> None:
        xm.set_rng_state(seed)

    def random_state(self) -> Any:
        return xm.get_rng_state()

    @contextmanager
    def checking(self, norm: Tensor) -> Iterator[bool]:
        """Waiting for the norm would leave the chip idle while the host traces the optimizer's step."""
        self.tentative = [TentativeStep(prepared.optimizer) for prepared in self.accelerator._optimizers]
        yield True
        for step in self.tentative:
            step.keep_if(norm.isfinite())
        # Read one by one from a pending graph, weights of one shape would get each other's gradients.
        self.run_graph()

    def skip_step(self) -> None:
        for step in self.tentative:
            step.take_back_on_host()

    def checkpointed(self, run: Callable, *args: Any) -> Any:
        # XLA would optimize torch's recomputation away. Its own needs an input with a gradient.
        if not args[0].requires_grad:
            args = (args[0].detach().requires_grad_(), *args[1:])
        return torch_xla.utils.checkpoint.checkpoint(run, *args, use_reentrant=True)

    @contextmanager
    def evaluating(self, module: Any) -> Iterator[Any]:
        self.broadcast_buffers(module)
        module.fast_paths.run_graph = run_graph_without_drawing
        yield self.to_decode_on_host(module) if self.why_on_host(module) else module

    def why_on_host(self, module: Any) -> str | None:
        """Decoding whose shapes change would compile for every token."""
        if not module.task.generates:
            return None
        if module.dependence[False].padding:
            return "padding would change the result"
        untried = "the task decodes by itself, or --fast_paths is false"
        return module.fast_paths.outcomes.get(DECODING, untried)

    def broadcast_buffers(self, module: nn.Module) -> None:
        if self.accelerator.num_processes > 1 and (buffers := list(saved_buffers(module).values())):
            xm.collective_broadcast(buffers)
            torch_xla.sync()

    def whole(self, module: Any) -> nn.Module:
        return self.copy_on_host(module)

    def to_decode_on_host(self, module: Any) -> nn.Module:
        if self._on_host is None:  # in float32, since the host has no autocast
            self._on_host = module.rebuild(with_companion=True).float()
        weights = {name: tensor.cpu() for name, tensor in module.model.state_dict().items()}
        self._on_host.model.load_state_dict(weights)
        return self._on_host

    def to_save(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()  # safetensors and torch.distributed.checkpoint can't read XLA storage
