"""Losses and plain objects across processes, the same way on every backend."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from evenstep.lib.errors import Stopped, UserError

T = TypeVar("T")


def gather_mean(accelerator: Accelerator, loss: Tensor | float, weight: Tensor | float = 1) -> Tensor:
    """The weighted mean of `loss` over all processes, as a 0-d tensor on each. All must call it.

    `loss` is a mean: a float, a 0-d tensor, or a vector with a mean for each example or for each device.
    Its length may differ between processes. `weight` is the number of targets behind it: one number for
    each entry, or one for all of them together. Left at 1, every entry counts once. An entry of weight 0
    is ignored, even if it is NaN.
    """
    # A 0-d tensor gathers to shape () on one process and (N,) on several, and not at all on older TPUs.
    losses = _vector(loss, accelerator.device)
    weights = _vector(weight, accelerator.device)
    if len(weights) == 1 and len(losses) != 1:
        weights = torch.where(weights == 1, weights, weights / max(len(losses), 1)).expand(len(losses))
    if len(weights) != len(losses):
        raise ValueError(f"gather_mean got {len(losses)} losses but {len(weights)} weights.")
    total = torch.where(weights != 0, losses * weights, 0).sum()
    totals = accelerator.gather(torch.stack([total, weights.sum()])[None]).sum(dim=0)
    return totals[0] / totals[1]


def _vector(value: Tensor | float, device: torch.device) -> Tensor:
    return torch.as_tensor(value).detach().reshape(-1).to(device, torch.float32)


def gather_numbers(accelerator: Accelerator, own: Iterable[float]) -> Tensor:
    """A row for each process. Nobody waits for it until it is read."""
    table = torch.tensor([list(own)], dtype=torch.float32)
    return accelerator.gather(table.to(accelerator.device)) if accelerator.num_processes > 1 else table


def from_everyone(accelerator: Accelerator | None, value: T) -> list[T]:
    """An all-gather of Python objects. XLA has no `gather_object`, so they travel as pickles in tensors."""
    if accelerator is None or accelerator.num_processes == 1:
        return [value]
    pickled = pickle.dumps(value)
    sizes = accelerator.gather(torch.tensor([len(pickled)], dtype=torch.int32, device=accelerator.device))
    size = max(4096, 1 << max(sizes.tolist()).bit_length())  # a power of two, so that XLA compiles few shapes
    words = np.frombuffer(bytearray(pickled.ljust(size, b"\0")), dtype=np.int32)
    gathered = accelerator.gather(torch.from_numpy(words[None]).to(accelerator.device))
    return [pickle.loads(of_process.tobytes()) for of_process in gathered.cpu().numpy()]


def on_each(accelerator: Accelerator | None, work: Callable[[], T]) -> list[T]:
    """Run `work` on every process. All get the results or, if one has a reason to stop, that reason."""
    outcome: tuple[Any, UserError | Stopped | None]
    try:
        outcome = work(), None
    except (UserError, Stopped) as error:
        outcome = None, error
    results, errors = zip(*from_everyone(accelerator, outcome))
    if reason := next((error for error in errors if error), None):
        raise reason
    return list(results)


def on_main(accelerator: Accelerator | None, work: Callable[[], T]) -> T:
    """As `on_each`, with only the main process doing the work."""
    is_main = accelerator is None or accelerator.is_main_process
    result: Any = on_each(accelerator, work if is_main else lambda: None)[0]
    return result
