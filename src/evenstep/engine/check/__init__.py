"""train.py --check: shows the data as the model will see it, and tries the task on a few examples.

It runs in one process on the CPU, trains nothing and writes no run folder.
"""

import logging
from collections import Counter
from typing import Any

import numpy as np

from evenstep.config import Config
from evenstep.engine.check.trials import Fault, Limit, Unchecked, try_task
from evenstep.engine.data.splits import Split, load_splits
from evenstep.engine.model.building import make_task
from evenstep.engine.model.virtual_devices import settle_virtual_devices
from evenstep.engine.reporting.overview import describe_dependence, describe_fast_paths
from evenstep.engine.run_folder.exporting import checkpoints_as_models
from evenstep.engine.run_folder.results import Result
from evenstep.lib.errors import UserError, plural
from evenstep.lib.extensions import extensions_of
from evenstep.lib.process import is_first
from evenstep.lib.readers import Row
from evenstep.lib.terminal import show_messages
from evenstep.task import Task

logger = logging.getLogger(__name__)
LABELS_SHOWN = 10
CHARACTERS_SHOWN = 600


def check_task(config: Config) -> Result:
    if is_first():
        show_messages()
        with checkpoints_as_models(config):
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
        settle_virtual_devices(module, config, train, training=True)
        logger.info(f"Result: {describe_dependence(module, config, training=True)}.")
    for finding in findings:
        if isinstance(finding, Limit):
            logger.warning(finding)
        elif isinstance(finding, Unchecked):
            logger.info(f"Not checked: {finding}")
    if faults := [finding for finding in findings if isinstance(finding, Fault)]:
        raise UserError("\n- ".join([f"--check found {plural(len(faults), 'fault')}:", *faults]))
    logger.info("No fault found.")


def show_data(task: Task, train: Split, held_out: Split | None) -> None:
    others = {f"Evaluation ({name})": other for name, other in held_out.others.items()} if held_out else {}
    for name, split in ({"Training": train, "Evaluation": held_out} | others).items():
        if split is None:
            continue
        examples = split.examples
        shortest, median, longest = np.percentile(examples.lengths, [0, 50, 100]).astype(int)
        targets = "" if extensions_of(task).count_targets else f", {examples.targets.sum():,} targets"
        title = f"{name} (the first block of the stream)" if split.stream else name
        logger.info(
            f"\n{title}: {len(split.rows):,} rows, "
            f"{len(examples):,} examples{targets}\n"
            f"  lengths: shortest {shortest}, median {median}, longest {longest}\n"
            f"  rows truncated: {len(examples.truncated_rows()):,}; "
            f"rows without a target: {len(examples.rows_without_targets(labelled_only=False)):,}"
        )
        if counts := Counter(label for row in split.rows for label in classes_of(task, row)):
            common = ", ".join(f"{label} {count:,}" for label, count in counts.most_common(LABELS_SHOWN))
            rarest = f", ... ({len(counts)} in all; the rarest has {min(counts.values()):,})"
            logger.info(f"  labels: {common}{rarest if len(counts) > LABELS_SHOWN else ''}")
    if held_out and held_out.seen_in_training is not None:
        logger.info(f"Rows shared by train and eval: {held_out.seen_in_training:,}")

    logger.info("\nExamples, with their targets in [[ ]]:")
    examples = train.examples.with_targets()
    for index in sorted({0, len(examples) - 1}):
        text = task.show(examples.data[index])
        half = CHARACTERS_SHOWN // 2
        text = text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} ... {text[-half:]}"
        logger.info("  " + text.replace("\n", "\\n"))


def classes_of(task: Task, row: Row) -> list[Any]:
    if (classes := extensions_of(task).classes_of(row)) is not None:
        return classes
    return [row["label"]] if task.report_kind == "classes" and "label" in row else []
