"""Watches torch calls, to see without a GPU what would go wrong on one.

The model and the batch are declared to be on a pretend device, whose name torch takes for the CPU. So
`torch.zeros(3, device=x.device)` is told apart from `torch.zeros(3)`, and every call still runs.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

PRETEND_DEVICE = torch.device("cpu", 7)
MAY_MIX = ("copy_", "view_as", "expand_as", "reshape_as", "_pack_padded_sequence", "_pad_packed_sequence")
FROM_OUTSIDE = "A tensor from outside the model and the batch stays on the CPU. Make it a buffer, or move it."
HERE, TORCH = str(Path(__file__)), str(Path(torch.__file__).parent)


class WrongDevice(Exception):
    pass


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def calling_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((HERE, TORCH + "/")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"


def loose_tensors(task: object, model: nn.Module) -> Iterator[tuple[Tensor, str]]:
    """Tensors that `model.to(device)` would leave behind, with the fix for each."""
    moved = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    owners = [(type(part).__name__, vars(part)) for part in model.modules()]
    for owner, attributes in [*owners, (type(task).__name__, vars(type(task)) | vars(task))]:
        for name, value in attributes.items():
            modules = [leaf for leaf in leaves(value) if isinstance(leaf, nn.Module)]
            inside = [tensor for part in modules for tensor in (*part.parameters(), *part.buffers())]
            fix = "Register it in the model with register_buffer, or as an nn.Parameter."
            if inside:
                fix = "Make it a part of the model, with nn.ModuleList for a list of layers."
            if inside and not any(tensor.requires_grad for tensor in inside):
                fix = "Return a frozen model from `build_companion`."
            why = f"`{owner}.{name}` is neither a parameter nor a buffer, so it won't move with the model"
            yield from ((t, f"{why}. {fix}") for t in (*tensors_in(value), *inside) if id(t) not in moved)


class DeviceWatch(TorchFunctionMode):
    """Raises WrongDevice where a GPU would say "found at least two devices"."""

    def __init__(self, task: object, model: nn.Module, batch: Any) -> None:
        super().__init__()
        self.left_behind = WeakIdKeyDictionary()  # tensor -> why it is on the CPU; None if it isn't
        for tensor, why in loose_tensors(task, model):
            self.left_behind[tensor] = why
        for tensor in (*model.parameters(), *model.buffers(), *tensors_in(batch)):
            self.left_behind[tensor] = None

    def is_on_device(self, tensor: Tensor) -> bool:
        return self.left_behind.get(tensor, "") is None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.device and self.is_on_device(args[0]):  # type: ignore[attr-defined]
            return PRETEND_DEVICE
        inputs = list(tensors_in((args, kwargs)))
        on_device = any(self.is_on_device(tensor) for tensor in inputs)
        made_here = (
            f"A tensor made at {calling_line()} is on the CPU wherever the model is. "
            "Pass device=x.device, with x an input."
        )
        reasons = [self.left_behind.get(tensor) for tensor in inputs if not self.is_on_device(tensor)]
        why = next(iter(reasons), None) or made_here

        if (target := self.destination(name, args, kwargs)) is not None:
            if target.type not in ("cpu", "meta"):
                raise WrongDevice(
                    f"{calling_line()} puts a tensor on the fixed device {target}, but each process has a "
                    "device of its own. Use x.device, with x an input."
                )
            on_device, why = target == PRETEND_DEVICE, made_here
        elif on_device and name not in MAY_MIX:
            self.refuse_mixing(name, args, inputs)
        result = func(*args, **kwargs)
        if target is not None and inputs and result is inputs[0]:
            result = result.view_as(result)  # a real move would have made a new tensor
        for tensor in tensors_in(result):
            if not any(tensor is given for given in inputs):
                self.left_behind[tensor] = None if on_device else why
        return result

    def destination(self, name: str, args: tuple, kwargs: dict) -> torch.device | None:
        """The device that this call names, if it names one."""
        if name in ("cuda", "cpu"):
            return torch.device(name)
        for value in (kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())):
            if isinstance(value, Tensor):
                return PRETEND_DEVICE if self.is_on_device(value) else torch.device("cpu")
            if isinstance(value, str | torch.device):
                return torch.device(value)
            if type(value) is int:
                return torch.device("cuda", value)
        return None

    def refuse_mixing(self, name: str, args: tuple, inputs: list[Tensor]) -> None:
        if name == "numpy":
            raise WrongDevice(f"{calling_line()} calls .numpy() on a tensor of the device. Add .cpu() first.")
        if name in ("__getitem__", "__setitem__") and self.is_on_device(args[0]):
            return  # indices may be on the CPU
        for tensor in inputs:
            if not self.is_on_device(tensor) and (tensor.ndim or tensor.requires_grad):  # 0-d ones are legal
                why = self.left_behind.get(tensor) or FROM_OUTSIDE
                raise WrongDevice(f"{why} It meets the model's tensors at {calling_line()}.")


class LossWatch(TorchFunctionMode):
    """Notes the lines of a loss that broadcast the batch against itself, and those that take a mean."""

    def __init__(self, size: int, targets: int) -> None:
        super().__init__()
        self.size, self.targets = size, targets
        self.broadcasts: dict[str, str] = {}
        self.means: set[str] = set()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        pair = [value for value in args[:2] if isinstance(value, Tensor)]
        if len(pair) == 2 and pair[0].shape != pair[1].shape:
            shapes = f"{tuple(pair[0].shape)} against {tuple(pair[1].shape)}"
            if name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"):
                self.broadcasts[calling_line()] = shapes
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        combines = len(pair) == 2 and name in ("sub", "add", "mul", "div", "truediv", "eq") and self.size > 1
        if combines and result.shape.count(self.size) > max(value.shape.count(self.size) for value in pair):
            self.broadcasts[calling_line()] = shapes
        if self.size == 1 and result.numel() == 1 and self.divides_by_targets(name, args, kwargs):
            self.means.add(calling_line())
        return result

    def divides_by_targets(self, name: str, args: tuple, kwargs: dict) -> bool:
        if name in ("div", "truediv"):
            return torch.as_tensor(args[1]).flatten().tolist() == [self.targets]
        return (name == "mean" and args[0].numel() >= self.targets) or kwargs.get("reduction") == "mean"
