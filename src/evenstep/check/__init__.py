"""train.py --check: shows the data as the model will see it, and tries the task on a few examples.

It runs in one process on the CPU, trains nothing and writes no run folder.
"""

import logging

from evenstep.check.summary import show_data
from evenstep.check.trials import Fault, Limit, Unchecked, try_task
from evenstep.config import Config
from evenstep.data.splits import load_splits
from evenstep.distributed.process import is_first
from evenstep.errors import UserError
from evenstep.reporting.overview import describe_fast_paths
from evenstep.reporting.promise import describe_dependence
from evenstep.reporting.terminal import show_messages
from evenstep.tasks import make_task

logger = logging.getLogger(__name__)


def check_task(config: Config) -> None:
    if not is_first():
        return
    show_messages()
    task = make_task(config)
    train, held_out = load_splits(task)
    show_data(task, train, held_out)

    findings = try_task(task, train, held_out)
    logger.info("")
    for topic, decision in task.decided.items():
        logger.info(f"{topic}: {decision}.")
    if not any(isinstance(finding, Fault) for finding in findings):
        if task.fast_paths:
            logger.info(f"Fast paths, compared with the plain one: {describe_fast_paths(task.fast_paths)}.")
        logger.info(f"Result: {describe_dependence(task, training=True)}.")
    for finding in findings:
        if isinstance(finding, Limit):
            logger.warning(finding)
        elif isinstance(finding, Unchecked):
            logger.info(f"Not checked: {finding}")
    if faults := [finding for finding in findings if isinstance(finding, Fault)]:
        count = f"{len(faults)} fault{'s' * (len(faults) > 1)}"
        raise UserError("\n- ".join([f"--check found {count}:", *faults]))
    logger.info("No fault found.")
