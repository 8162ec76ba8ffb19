"""BatchNorm written out, where a device's own would crash or compute something else.

- One row with a 1x1 feature map has no statistics. It gets the running ones.
- torch_xla keeps a variance without Bessel's correction, and has no backward pass for a frozen BatchNorm.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def normalize_anywhere(forward: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """The module's own `forward` still runs, since a subclass may do more in it."""
    with WrittenOut() if values.numel() == values.shape[1] or values.device.type == "xla" else nullcontext():
        return forward(values)


class WrittenOut(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return (batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})


def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    values, count = input.float().movedim(1, -1), input.numel() // input.shape[1]
    mean, variance = running_mean, running_var
    if running_mean is None or (training and count > 1):
        axes = tuple(range(input.ndim - 1))
        mean = values.mean(axes)
        variance = (values - mean).square().mean(axes)
        if running_mean is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * (count / (count - 1)), momentum)
    values = (values - mean) * ((variance + eps).rsqrt() * (1 if weight is None else weight))
    return (values if bias is None else values + bias).to(input.dtype).movedim(-1, 1)
