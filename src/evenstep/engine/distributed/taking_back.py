"""An optimizer's step that is taken before the host knows whether its gradient was finite."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only


class TentativeStep:
    """Made just before the step. On a lazy device the copies are only names for earlier values."""

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.groups = optimizer, [dict(group) for group in optimizer.param_groups]
        self.state = tree_map_only(
            Tensor, lambda one: one.clone() if one.is_cpu else one, dict(optimizer.state)
        )
        weights = [w for group in self.groups for w in group["params"] if w.grad is not None]
        tensors = (one for one in tree_leaves([weights, self.state]) if isinstance(one, Tensor))
        self.on_device = [(one, one.clone()) for one in tensors if not one.is_cpu]

    @torch.no_grad()
    def keep_if(self, is_good: Tensor) -> None:
        """Just after the step, the device chooses between the new values and the old."""
        while self.on_device:  # an old value that is still named would keep its memory
            tensor, old = self.on_device.pop()
            tensor.copy_(tensor.where(is_good, old))
        # Only what the step itself has changed: the scheduler goes on after a skipped step too.
        pairs: Any = zip(self.groups, self.optimizer.param_groups)
        self.groups = [{key: old[key] for key in old if old[key] is not new[key]} for old, new in pairs]

    def take_back_on_host(self) -> None:
        """What the device couldn't: Adam's count of its steps, or the state that a first step made."""
        self.optimizer.state.clear()
        self.optimizer.state.update(self.state)
        for group, old in zip(self.optimizer.param_groups, self.groups):
            group.update(old)
