"""train.py --check: shows the data as the model will see it, and tries the task on a few examples.

It runs in one process on the CPU, trains nothing and writes no run folder.
"""

import logging

from evenstep.config import Config
from evenstep.engine.check.summary import show_data
from evenstep.engine.check.trials import Fault, Limit, Unchecked, try_task
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.making import make_task
from evenstep.engine.reporting.overview import describe_fast_paths
from evenstep.engine.reporting.promise import describe_dependence
from evenstep.engine.run_folder.results import Result
from evenstep.lib.errors import UserError, plural
from evenstep.lib.process import is_first
from evenstep.lib.terminal import show_messages

logger = logging.getLogger(__name__)


def check_task(config: Config) -> Result:
    if is_first():
        show_messages()
        report_findings(config)
    return Result({}, None)


def report_findings(config: Config) -> None:
    task = make_task(config)
    train, held_out = load_splits(task, config)
    show_data(task, train, held_out)

    module, findings = try_task(task, config, train, held_out)
    logger.info("")
    for topic, decision in task.decided.items():
        logger.info(f"{topic}: {decision}.")
    if module and not any(isinstance(finding, Fault) for finding in findings):
        if outcomes := module.fast_paths.outcomes:
            logger.info(f"Fast paths, compared with the plain one: {describe_fast_paths(outcomes)}.")
        logger.info(f"Result: {describe_dependence(module, config, training=True)}.")
    for finding in findings:
        if isinstance(finding, Limit):
            logger.warning(finding)
        elif isinstance(finding, Unchecked):
            logger.info(f"Not checked: {finding}")
    if faults := [finding for finding in findings if isinstance(finding, Fault)]:
        raise UserError("\n- ".join([f"--check found {plural(len(faults), 'fault')}:", *faults]))
    logger.info("No fault found.")
