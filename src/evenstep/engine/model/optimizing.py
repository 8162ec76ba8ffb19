"""What the loop needs of an optimizer and a schedule, whether they are the task's or those of train.py."""

import logging
import math
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from evenstep.config import Config
from evenstep.lib.errors import UserError, listing
from evenstep.lib.extensions import overrides
from evenstep.lib.flag_reads import unread_flags
from evenstep.task import Task

logger = logging.getLogger(__name__)


REPLACED_FLAGS = {
    "build_optimizer": ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    "build_scheduler": ("lr_scheduler_type", "warmup_steps"),
}


def own_optimizer(task: Task, model: nn.Module) -> Optimizer | None:
    """What the task's `build_optimizer` returns, if it has one."""
    if not overrides(task, "build_optimizer"):
        return None
    return checked("build_optimizer", task.build_optimizer(model), Optimizer)


def own_scheduler(task: Task, optimizer: Optimizer, steps: int | None) -> LRScheduler | None:
    """What the task's `build_scheduler` returns, if it has one."""
    if not overrides(task, "build_scheduler"):
        return None
    if steps is None:
        raise UserError("`build_scheduler` needs the number of steps: on a stream, give --max_steps.")
    return checked("build_scheduler", task.build_scheduler(optimizer, steps), LRScheduler)


def checked(method: str, built: Any, kind: type) -> Any:
    if isinstance(built, LBFGS | ReduceLROnPlateau):
        raise UserError(
            f"{type(built).__name__} needs an argument for its `step`, and the loop calls that once a step "
            f"with none. Return another from `{method}`, or edit the call in train.py."
        )
    if not isinstance(built, kind):
        raise UserError(f"`{method}` must return a torch {kind.__name__}, not {type(built).__name__}.")
    return built


def check_optimizers(task: Task, config: Config, model: nn.Module, optimizers: list[Optimizer]) -> None:
    """Refuse parameters that none of them updates, and say which flags apply to a task's own."""
    refuse_left_out(model, optimizers)
    for method, flags in REPLACED_FLAGS.items():
        for flag in unread_flags(config, flags) if overrides(task, method) else ():
            logger.warning(f"--{flag} does nothing, unless the task's `{method}` reads self.config.{flag}.")
    if overrides(task, "build_optimizer"):
        clipping = f"clipped to norm {config.max_grad_norm}" if config.max_grad_norm else "not clipped"
        schedule = f"the {config.lr_scheduler_type} schedule (--lr_scheduler_type)"
        logger.info(
            f"The task's own {type(optimizers[0]).__name__} follows "
            f"{'its own schedule' if overrides(task, 'build_scheduler') else schedule}. "
            f"The gradient is {clipping} (--max_grad_norm)."
        )


def refuse_left_out(model: nn.Module, optimizers: list[Optimizer]) -> None:
    """Nothing would clear those gradients, which would grow and count in the norm that is clipped."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trained:
        raise UserError("The model has no parameter to train. Check --freeze, and `build_model`.")
    updated = {weight for one in optimizers for group in one.param_groups for weight in group["params"]}
    if left := [name for name, weight in trained.items() if weight not in updated]:
        raise UserError(
            f"The optimizer leaves out {listing(left, 4)}. Add them in `build_optimizer` or "
            "`make_optimizer`, or say that they aren't trained, with --freeze or requires_grad_(False)."
        )


def schedule_settings(config: Config, steps: int | None) -> tuple[str, int]:
    """The kind of schedule, and its steps of warm-up. `steps` is None for a stream of unknown length."""
    kind, warmup = config.lr_scheduler_type, config.warmup_steps
    if steps is None and kind in ("linear", "cosine", "polynomial"):
        logger.warning(f"A {kind} schedule needs --max_steps on a stream, so the learning rate won't decay.")
        kind = "constant_with_warmup"
    if 0 < warmup < 1 and steps is None:
        raise UserError("--warmup_steps as a fraction needs --max_steps on a stream. Give a number of steps.")
    if kind == "constant" and warmup:
        logger.warning("The constant schedule ignores --warmup_steps; constant_with_warmup doesn't.")
    if kind == "polynomial" and config.learning_rate <= 1e-7:
        raise UserError("The polynomial schedule ends at 1e-7, so --learning_rate must be above that.")
    return kind, math.ceil(warmup * (steps or 0)) if warmup < 1 else int(warmup)
