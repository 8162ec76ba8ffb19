"""The data in numbers, and two examples as the model will see them."""

import logging
from collections import Counter
from typing import Any

import numpy as np

from evenstep.engine.data.splits import Split
from evenstep.lib.extensions import extensions_of
from evenstep.lib.readers import Row
from evenstep.task import Task

logger = logging.getLogger(__name__)

LABELS_SHOWN = 10
CHARACTERS_SHOWN = 600


def show_data(task: Task, train: Split, held_out: Split | None) -> None:
    for name, split in (("Training", train), ("Evaluation", held_out)):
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
