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

    findings = try_task(task, train.examples.with_targets())
    logger.info("")
    for finding in findings:
        if isinstance(finding, Limit):
            logger.warning(finding)
        elif isinstance(finding, Unchecked):
            logger.info(f"Not checked: {finding}")
    if faults := [finding for finding in findings if isinstance(finding, Fault)]:
        count = f"{len(faults)} fault{'s' * (len(faults) > 1)}"
        raise UserError("\n- ".join([f"--check found {count}:", *faults]))
    logger.info("No fault found.")
