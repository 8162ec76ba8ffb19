"""The optimizer, and the learning rate as a pure function of the step."""

import logging
import math
from collections.abc import Callable

import torch
import transformers
from torch import nn

from evenstep.config import Config
from evenstep.errors import UserError

logger = logging.getLogger(__name__)


def make_optimizer(module: nn.Module, config: Config, *, fused: bool) -> torch.optim.Optimizer:
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    if not trained:
        raise UserError("The model has no parameter to train. Check what `build_model` freezes.")
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if config.optim == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    return torch.optim.AdamW(groups, lr=config.learning_rate, fused=fused or None)


def make_schedule(config: Config, steps: int | None) -> Callable[[int], float]:
    """The learning rate after so many steps. With no scheduler object, there is none to step or to save."""
    kind, warmup = config.lr_scheduler_type, config.warmup_steps
    if steps is None and kind in ("linear", "cosine", "polynomial"):
        logger.warning(f"A {kind} schedule needs --max_steps on a stream, so the learning rate won't decay.")
        kind = "constant_with_warmup"
    if 0 < warmup < 1 and steps is None:
        raise UserError("--warmup_steps as a share needs --max_steps on a stream. Give a number of steps.")
    if kind == "constant" and warmup:
        logger.warning("The constant schedule ignores --warmup_steps; constant_with_warmup doesn't.")
    if kind == "polynomial" and config.learning_rate <= 1e-7:
        raise UserError("The polynomial schedule ends at 1e-7, so --learning_rate must be above that.")
    warmup = math.ceil(warmup * (steps or 0)) if warmup < 1 else int(warmup)
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
    factor = transformers.get_scheduler(kind, stand_in, warmup, steps).lr_lambdas[0]
    return lambda done: config.learning_rate * factor(done)
