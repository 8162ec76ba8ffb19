"""A task's own optimizer and schedule: what the loop needs of them, and the flags that they replace."""

import logging
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from evenstep.errors import UserError, listing
from evenstep.tasks.base import Task
from evenstep.tasks.shared.overriding import ignored_flags, overrides

logger = logging.getLogger(__name__)

OPTIMIZER_FLAGS = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
SCHEDULE_FLAGS = ("lr_scheduler_type", "warmup_steps")


def own_optimizer(task: Task, model: nn.Module) -> Optimizer | None:
    """What the task's `build_optimizer` returns, if it has one."""
    if not overrides(task, "build_optimizer"):
        return None
    optimizer = checked(task, "build_optimizer", task.build_optimizer(model), Optimizer, OPTIMIZER_FLAGS)
    updated = {weight for group in optimizer.param_groups for weight in group["params"]}
    # Nothing would clear their gradients, which would grow and count in the norm that is clipped.
    if left := [name for name, w in model.named_parameters() if w.requires_grad and w not in updated]:
        raise UserError(
            f"`build_optimizer` leaves out {listing(left, 4)}. Give them to the optimizer, or say that they "
            "are not trained, with --freeze or requires_grad_(False)."
        )
    config = task.config
    clipping = f"clipped to norm {config.max_grad_norm}" if config.max_grad_norm else "not clipped"
    schedule = f"the {config.lr_scheduler_type} schedule (--lr_scheduler_type)"
    logger.info(
        f"The task's own {type(optimizer).__name__} follows "
        f"{'its own schedule' if overrides(task, 'build_scheduler') else schedule}. "
        f"The gradient is {clipping} (--max_grad_norm)."
    )
    return optimizer


def own_scheduler(task: Task, optimizer: Optimizer, steps: int | None) -> LRScheduler | None:
    """What the task's `build_scheduler` returns, if it has one."""
    if not overrides(task, "build_scheduler"):
        return None
    if steps is None:
        raise UserError("`build_scheduler` needs the number of steps: on a stream, give --max_steps.")
    scheduler = task.build_scheduler(optimizer, steps)
    return checked(task, "build_scheduler", scheduler, LRScheduler, SCHEDULE_FLAGS)


def checked(task: Task, method: str, built: Any, kind: type, replaced: tuple[str, ...]) -> Any:
    if isinstance(built, LBFGS | ReduceLROnPlateau):
        raise UserError(
            f"{type(built).__name__} needs an argument for its `step`, and the loop calls that once a step "
            f"with none. Return another from `{method}`, or edit the call in train.py."
        )
    if not isinstance(built, kind):
        raise UserError(f"`{method}` must return a torch {kind.__name__}, not {type(built).__name__}.")
    for flag in ignored_flags(task, replaced):
        logger.warning(f"--{flag} does nothing, unless the task's `{method}` reads self.config.{flag}.")
    return built
