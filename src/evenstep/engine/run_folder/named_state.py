"""Whatever the loop names in its `state`, taken apart for a checkpoint and put together again.

Tensors are stored by their path, such as `optimizer/model.head.weight/exp_avg`, so that any number of
processes can read them. The rest is an outline of plain values, with `...` in each tensor's place.
"""

import copy
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from evenstep.lib.errors import UserError

OF_THE_DEVICE = ("params", "fused", "foreach", "capturable")  # a group's settings that aren't state


def unwrapped(part: Any) -> Any:
    if isinstance(part, AcceleratedOptimizer):
        return part.optimizer
    return part.scheduler if isinstance(part, AcceleratedScheduler) else part


def is_schedule(part: Any) -> bool:
    """Whether it follows from its step count. Then it is replayed, which also suits a run made longer."""
    return isinstance(part, LRScheduler) and not isinstance(part, ReduceLROnPlateau)


def weight_names(optimizer: Optimizer, module: nn.Module) -> list[str]:
    """In the order in which the optimizer's state_dict numbers them."""
    names = {id(weight): name for name, weight in module.named_parameters()}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [names.get(id(weight), str(number)) for number, weight in enumerate(weights)]


def state_of(name: str, part: Any, module: nn.Module) -> Any:
    if is_schedule(part):
        return getattr(part, "last_epoch", None)
    if isinstance(part, Optimizer):
        state = part.state_dict()
        by_weight = {key: state["state"].get(n, {}) for n, key in enumerate(weight_names(part, module))}
        return state | by_weight | {"state": {k: v for k, v in state["state"].items() if type(k) is not int}}
    # A model inside a dict or a list would come back as a copy, which the loop's variables don't point to.
    items = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    is_plain = isinstance(part, dict | list | Tensor) and not any(hasattr(i, "state_dict") for i in items)
    if name == "weights" or not (is_plain or hasattr(part, "load_state_dict")):
        raise UserError(
            f"`state[{name!r}]` can't be resumed. It must be a tensor, a dict or a list of plain values and "
            "tensors, or one object with state_dict and load_state_dict; and not be named `weights`."
        )
    return part if is_plain else part.state_dict()


def load_into(part: Any, state: Any, module: nn.Module) -> None:
    if is_schedule(part):
        for _ in range(state):
            part.step()
    elif isinstance(part, Optimizer):
        names = weight_names(part, module)
        by_number = {number: slots for number, name in enumerate(names) if (slots := state.pop(name, {}))}
        groups = part.state_dict()["param_groups"]
        if len(saved := state.get("param_groups", groups)) != len(groups):
            raise UserError(f"The run had {len(saved)} parameter groups, not {len(groups)}. Start a new run.")
        for group, stored in zip(groups, saved):  # a group with an initial_lr gets its rate from a scheduler
            ours = (*OF_THE_DEVICE, "lr", "initial_lr") if "initial_lr" in group else OF_THE_DEVICE
            group.update({key: value for key, value in stored.items() if key not in ours})
        part.load_state_dict(state | {"state": state.get("state", {}) | by_number, "param_groups": groups})
    elif isinstance(part, dict):
        part.clear()
        part.update(state)
    elif isinstance(part, list):
        part[:] = state
    elif isinstance(part, Tensor):
        part.detach().copy_(state)
    else:
        part.load_state_dict(state)


def replace_leaves(value: Any, path: str, replace: Callable[[str, Any], Any]) -> Any:
    """A copy in which `replace(path, leaf)` stands for each leaf of nested dicts, lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(replace_leaves(item, f"{path}/{n}", replace) for n, item in enumerate(value))
    if not isinstance(value, dict):
        return replace(path, value)
    value = copy.copy(value)
    for key, item in value.items():
        value[key] = replace_leaves(item, f"{path}/{key}", replace)
    return value


def take_apart(parts: dict[str, Any], module: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The outline, and the tensors."""
    tensors: dict[str, Tensor] = {}

    def set_aside(path: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors[path], leaf = leaf, ...
        return leaf

    states = {name: state_of(name, part, module) for name, part in parts.items()}
    return {name: replace_leaves(state, name, set_aside) for name, state in states.items()}, tensors
