"""train.py --check: shows the data as the model will see it, and tries the task on a few examples.

It runs in one process on the CPU, trains nothing and writes no run folder.
"""

import logging

from evenstep.checking.probes import probe
from evenstep.checking.summary import show_data
from evenstep.config import Config
from evenstep.data.splits import make_source, read, training_splits
from evenstep.distributed.process import is_first
from evenstep.errors import UserError
from evenstep.job import load_metrics, make_task

logger = logging.getLogger(__name__)


def check(config: Config) -> None:
    if not is_first():
        return
    load_metrics(config)
    task = make_task(config)
    rows = read(task, make_source(task, "train"))
    task.state = task.state or task.fit(rows.rows)
    train, held = training_splits(task, rows)
    show_data(task, train, held)

    findings = probe(task, train.examples.with_targets())
    logger.info("")
    for finding in findings:
        if finding.kind == "limit":
            logger.warning(finding.text)
        elif finding.kind == "not checked":
            logger.info(f"Not checked: {finding.text}")
    if faults := [finding.text for finding in findings if finding.kind == "fault"]:
        raise UserError(
            f"--check found {len(faults)} fault{'s' * (len(faults) > 1)}:\n- " + "\n- ".join(faults)
        )
    logger.info("No fault found.")
