"""What a run says, at its start, about keeping the promise."""

import logging

from evenstep.data.cutting import avoids_padding, virtual_devices
from evenstep.data.global_batches import GlobalBatch
from evenstep.data.micro_batches import Loader
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

FEW_ROWS = 4  # for BatchNorm


def describe_dependence(task: Task, training: bool) -> str:
    found, groups = task.dependence, virtual_devices(task, training)
    causes = {
        "dropout": training and found.dropout,
        "random numbers in training": training and found.noise,
        "BatchNorm": training and found.batch_norm,
        "a coupled loss": found.coupling or (groups and task.model_aux_loss),
    }
    through = " and ".join(cause for cause, is_there in causes.items() if is_there)
    if found.other:
        text = f"may depend on the devices, through {' and '.join(filter(None, [through, found.other]))}"
    elif not through:
        text = "depends on nothing of the hardware: it is the same on any number of devices"
    elif groups:
        text = f"the same on any number of devices of this kind: the groups fix {through}"
    else:
        text = f"depends on the cut, and so on the devices, through {through}. "
        text += "With --virtual_devices N, it is the same on 1 to N of them"
    if avoids_padding(task, training):
        text += ". Padding or a longer neighbour would change it, so each micro-batch has one length"
    if task.model_aux_loss and not groups:
        text += ". The model adds a loss of its own, so each micro-batch has one example"
    return text


def warn_of_cut(task: Task, loader: Loader, batch: GlobalBatch) -> None:
    """`batch` stands for every full one."""
    planner, found = loader.planner, task.dependence
    if planner.virtual_devices and planner.processes > planner.virtual_devices:
        logger.warning(
            f"{planner.processes} processes share {planner.virtual_devices} groups, so some are idle. To use "
            "them all, start a run with more --virtual_devices."
        )
    if found.batch_norm:
        cuts = [cut for process in range(planner.processes) for cut in loader.plan(batch, process)]
        fewer = "--virtual_devices" if planner.virtual_devices else "devices, raise --max_micro_batch_size"
        if (fewest := min(len(cut.members) for cut in cuts if cut.members)) < FEW_ROWS:
            logger.warning(
                f"BatchNorm takes its statistics from micro-batches with as few rows as {fewest}, which "
                f"changes the gradient a lot. Raise --batch_size, use fewer {fewer}, or freeze BatchNorm."
            )
    mixes = found.batch_norm or found.coupling or (task.model_aux_loss and planner.virtual_devices)
    if mixes and planner.ladder and planner.ladder.size > 1:
        what = "BatchNorm's statistics" if found.batch_norm else "the coupled loss"
        logger.warning(
            f"A micro-batch of fewer than {planner.ladder.size} examples, as at the end of an epoch, is "
            f"filled with copies. That filler enters {what}."
        )
