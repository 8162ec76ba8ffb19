"""What a run says, at its start, about keeping the promise."""

import logging

from evenstep.config import Config
from evenstep.engine.batching.loader import Loader
from evenstep.engine.batching.planner_setup import avoids_padding, virtual_devices
from evenstep.engine.data.global_batches import GlobalBatch
from evenstep.engine.model.module import TaskModule
from evenstep.lib.extensions import extensions_of

logger = logging.getLogger(__name__)

FEW_ROWS = 4  # for BatchNorm


def describe_dependence(module: TaskModule, config: Config, training: bool) -> str:
    found, is_fixed = module.dependence, virtual_devices(module, config, training)
    adds_a_loss = extensions_of(module.task).model_aux_loss
    causes = {
        "dropout": training and found.dropout,
        "random numbers in training": training and found.noise,
        "BatchNorm": training and found.batch_norm,
        "a coupled loss": found.coupling or (is_fixed and adds_a_loss),
    }
    named = " and ".join(cause for cause, is_there in causes.items() if is_there)
    if found.other:
        text = f"may depend on the devices, through {' and '.join(filter(None, [named, found.other]))}"
    elif not named:
        text = "depends on nothing of the hardware: it is the same on any number of devices"
    elif is_fixed:
        text = f"the same on any number of devices of this kind: the virtual devices fix {named}"
    else:
        text = f"varies with the number of devices, through {named}. "
        text += "With --virtual_devices N, it is the same on 1 to N of them"
    if avoids_padding(module, training):
        text += ". Padding or a longer neighbour would change it, so each micro-batch has one length"
    if adds_a_loss and not is_fixed:
        text += ". The model adds a loss of its own, so each micro-batch has one example"
    return text


def warn_about_split(loader: Loader, batch: GlobalBatch) -> None:
    """`batch` stands for every full one."""
    planner, found = loader.planner, loader.module.dependence
    if planner.virtual_devices and planner.processes > planner.virtual_devices:
        logger.warning(
            f"{planner.processes} processes share {planner.virtual_devices} virtual devices, so some are "
            "idle. To use them all, start a run with more --virtual_devices."
        )
    if found.batch_norm:
        parts = [part for process in range(planner.processes) for part in loader.plan(batch, process)]
        fewer = "--virtual_devices" if planner.virtual_devices else "devices, raise --max_micro_batch_size"
        if (fewest := min(len(part.members) for part in parts if part.members)) < FEW_ROWS:
            logger.warning(
                f"BatchNorm takes its statistics from micro-batches with as few rows as {fewest}, which "
                f"changes the gradient a lot. Raise --batch_size, use fewer {fewer}, or freeze BatchNorm."
            )
    adds_a_loss = extensions_of(loader.module.task).model_aux_loss
    mixes = found.batch_norm or found.coupling or (adds_a_loss and planner.virtual_devices)
    if mixes and planner.buckets and planner.buckets.size > 1:
        what = "BatchNorm's statistics" if found.batch_norm else "the coupled loss"
        logger.warning(
            f"A micro-batch of fewer than {planner.buckets.size} examples, as at the end of an epoch, is "
            f"filled with dummy examples, which enter {what}."
        )
