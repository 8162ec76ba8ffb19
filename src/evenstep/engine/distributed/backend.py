"""What the loops need to know of the hardware. This class is one device or DDP; FSDP and XLA extend it."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.engine.distributed.gathering import from_everyone
from evenstep.engine.distributed.idling import average_the_busy, with_the_idle_cores
from evenstep.engine.randomness.generators import device_state
from evenstep.lib.errors import plural
from evenstep.lib.layers import layers_of, scratch_buffers

USUAL_MEMORY = 16e9  # bytes, for a device that doesn't tell: what a T4 and a TPU v5e have


class Backend:
    name = "DDP"
    lockstep = False
    """Whether all processes must run the same number of micro-batches. Then none can retry alone."""

    sharded = False
    is_sent_weights = False
    """Whether this process gets the weights from the main one, and so needn't load them."""
    reshards = False
    """Whether a layer's whole weights are freed after each use."""
    offloads = False
    """Whether the shards and the optimizer's state lie on the host."""

    divides_cores = False
    """Not if the user has set the number of threads."""

    def __init__(self, accelerator: Accelerator, precision: str) -> None:
        self.accelerator, self.precision = accelerator, precision
        self.busy_processes = accelerator.num_processes
        """Those that the gradients are averaged over. `build_module` leaves out any that will be idle."""

    @property
    def fuses_optimizer(self) -> bool:
        return self.accelerator.device.type in ("cpu", "cuda", "xpu", "mps")

    @property
    def fixed_shapes(self) -> bool:
        """Whether each new shape costs a compilation. TorchTPU's device type is "tpu"."""
        return self.accelerator.device.type in ("xla", "tpu")

    @property
    def pins_memory(self) -> bool:
        """Only then may a copy to the device go on in the background. MPS would read freed memory."""
        return self.accelerator.device.type == "cuda"

    def memory(self) -> float:
        """The device's whole memory in bytes. What is free now would differ from run to run."""
        device = self.accelerator.device
        if device.type in ("cuda", "xpu"):
            return torch.get_device_module(device).get_device_properties(device).total_memory
        return torch.mps.recommended_max_memory() if device.type == "mps" else USUAL_MEMORY

    def least_memory(self) -> float:
        """Of all processes' devices, so that they plan alike. All must call it."""
        return min(from_everyone(self.accelerator, self.memory()))

    def has_memory_to_spare(self) -> bool:
        """Whether a third of it has never been needed. Only CUDA can tell."""
        device = self.accelerator.device
        if device.type != "cuda":
            return False
        free, _ = torch.cuda.mem_get_info(device)
        return free > torch.cuda.max_memory_reserved(device) / 2

    def release_cached_memory(self) -> None:
        """Apple's GPU keeps buffers for each shape that it has seen, and would come to swap."""
        is_mps = self.accelerator.device.type == "mps"
        if is_mps and torch.mps.driver_allocated_memory() > 0.8 * self.memory():
            torch.mps.empty_cache()

    def describe(self) -> str:
        device, count = self.accelerator.device, self.accelerator.num_processes
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        if device.type == "cpu":
            kind += f" ({plural(torch.get_num_threads(), 'thread')})"
        precision = "float32" if self.precision == "no" else f"{self.precision} over float32 weights"
        how = f" with {self.name}" if count > 1 and self.name != kind else ""
        return f"{count} x {kind}{how}, {precision}"

    def place(self, module: nn.Module) -> None:
        """Ready the module for an optimizer and for `accelerator.prepare`."""
        module.to(self.accelerator.device)

    def finish_preparing(self, model: nn.Module) -> None:
        """For what `accelerator.prepare` returned."""
        if self.busy_processes < self.accelerator.num_processes:
            wrapper = next(part for part in model.modules() if isinstance(part, DistributedDataParallel))
            wrapper.register_comm_hook(self.busy_processes, average_the_busy)

    def cores_for_a_step(self) -> AbstractContextManager:
        borrows = self.accelerator.process_index < self.busy_processes < self.accelerator.num_processes
        return with_the_idle_cores(self.busy_processes) if borrows and self.divides_cores else nullcontext()

    def prepare_to_evaluate(self, module: nn.Module) -> None:
        """For eval.py, which needs mixed precision but no DDP wrapper."""
        self.accelerator.prepare_model(module, evaluation_mode=True)

    def autocast(self) -> AbstractContextManager:
        return nullcontext()  # `accelerator.prepare` has wrapped the model's forward in one

    def run_graph(self) -> None:
        """Start what has been computed lazily so far. It doesn't wait for the result."""

    def read(self, value: Tensor) -> float:
        return self.read_all({"": value})[""]

    def read_all(self, values: dict[str, Any]) -> dict[str, Any]:
        """With plain numbers in place of tensors. FSDP's norms may come in shards."""
        return {
            name: self.gathered(one).tolist() if isinstance(one, Tensor) else one
            for name, one in values.items()
        }

    @contextmanager
    def checking(self, norm: Tensor) -> Iterator[bool]:
        """Around `optimizer.step()`, which must have no effect unless the gradient's norm is finite."""
        yield math.isfinite(self.read(norm))

    def seed_device(self, seed: int) -> None:
        if self.accelerator.device.type != "cpu":
            module = torch.get_device_module(self.accelerator.device)
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)  # MPS has only the second

    def random_state(self) -> Any:
        """It changes with every draw on the device."""
        return device_state(self.accelerator.device)

    def skip_step(self) -> None:
        """After a step whose gradient wasn't finite."""
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.update()  # fp16 overflowed, so go on with a lower loss scale

    def recompute_activations(self, module: nn.Module) -> None:
        """Gradient checkpointing, layer by layer, for any model."""

        def forward(layer: nn.Module, plain: Callable, *args: Any, **kwargs: Any) -> Any:
            calls = itertools.count()

            def run(*args: Any) -> Any:
                with scratch_buffers(layer) if next(calls) else nullcontext():  # BatchNorm must count once
                    return plain(*args, **kwargs)

            return self.checkpointed(run, *args) if torch.is_grad_enabled() else run(*args)

        for layer in layers_of(module):
            layer.forward = partial(forward, layer, layer.forward)

    def checkpointed(self, run: Callable, *args: Any) -> Any:
        device = self.accelerator.device
        if device.type not in ("cpu", "cuda"):  # on MPS, torch would recompute with other dropout masks
            run = with_same_random_numbers(run, torch.get_device_module(device))
        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)

    @contextmanager
    def evaluating(self, module: Any) -> Iterator[Any]:
        """The module to evaluate with. It isn't the DDP wrapper, which hangs if a process has no batch."""
        self.broadcast_buffers(module)
        yield module

    def why_on_host(self, module: Any) -> str | None:
        """The reason, if `evaluating` gives a copy of the module on the host's CPU."""
        return None

    def broadcast_buffers(self, module: nn.Module) -> None:
        """BatchNorm's statistics differ by process. The main one's are saved, so they are the ones scored."""
        if self.accelerator.num_processes > 1:
            for buffer in saved_buffers(module).values():
                dist.broadcast(buffer, src=0)

    def whole(self, module: Any) -> nn.Module:
        """A module whose weights can be saved, at least on the main process. All must call it."""
        return module

    def copy_on_host(self, module: Any) -> Any:
        """Only the main process gets one, a tensor at a time. All must call it."""
        is_main = self.accelerator.is_main_process
        copy = module.rebuild(with_companion=False) if is_main else module
        targets = copy.model.state_dict()
        for name, tensor in module.model.state_dict().items():
            whole = self.gathered(tensor)
            if is_main:
                targets[name].copy_(whole)
        return copy

    def gathered(self, tensor: Tensor) -> Tensor:
        return tensor

    def to_save(self, tensor: Tensor) -> Tensor:
        return tensor


def with_same_random_numbers(run: Callable, device_module: Any) -> Callable:
    """A later call draws what the first one drew, and leaves the device's random state as it found it."""
    states = []

    def repeatable(*args: Any) -> Any:
        states.append(device_module.get_rng_state())
        if len(states) == 1:
            return run(*args)
        device_module.set_rng_state(states[0])
        try:
            return run(*args)
        finally:  # torch ends a recomputation early, by an exception
            device_module.set_rng_state(states.pop())

    return repeatable


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Of the task's module itself, and not of a wrapper around it."""
    names = {name for name in module.state_dict() if not name.startswith("companion.")}
    return {name: buffer for name, buffer in module.named_buffers() if name in names}
