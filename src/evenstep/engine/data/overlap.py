"""Rows with the same input: holding them out together, and counting those that are on both sides."""

import json
import logging
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from struct import unpack
from typing import Any

import numpy as np

from evenstep.config import Config
from evenstep.engine.data.global_batches import shuffled
from evenstep.lib.errors import UserError
from evenstep.lib.readers import Row
from evenstep.lib.storage import plain_content, written_aside
from evenstep.lib.stored_runs import run_around
from evenstep.task import Task

logger = logging.getLogger(__name__)

INPUTS_FILE = "training_inputs.npy"

as_json_text = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=plain_content).encode


def input_key(value: Any) -> tuple[int, ...]:
    """Two hashes, each as two int32: of the input, and of the input without its case and spacing."""
    if value is None:
        return ()
    text = as_json_text(value)
    loose = text.casefold().replace("\\n", "").replace("\\t", "").replace("\\r", "")
    loose = "".join(loose.replace(" ", "").split())  # `split` alone would make an object of each word
    hashes = (blake2b(one.encode(errors="replace"), digest_size=8).digest() for one in (text, loose))
    return unpack("<4i", b"".join(hashes))


def as_hashes(keys: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's two hashes, from its `input_key`."""
    if not np.size(keys):
        return None, None
    exact, loose = np.ascontiguousarray(keys, dtype="<i4").view("<i8").T
    return exact, loose


def hash_inputs(task: Task, rows: Iterable[Row]) -> tuple[Any, Any]:
    """As `as_hashes`, for the rows of a stream, which aren't in the cache."""
    return as_hashes([input_key(task.input_of(row)) for row in rows])


def hold_out(total: int, inputs: np.ndarray | None, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and those to evaluate on. Rows with the same `inputs` stay on one side."""
    inputs = np.arange(total) if inputs is None or not config.rules.holds_out_repeats_together else inputs
    _, firsts, groups, sizes = np.unique(inputs, return_index=True, return_inverse=True, return_counts=True)
    order = shuffled(total, config.seed)
    drawn = groups[order[np.isin(order, firsts)]].tolist()
    room = min(max(1, round(total * config.eval_share)), total - 1) if config.eval_share else 0
    chosen = [min(drawn, key=sizes.__getitem__)] if 0 < room < sizes.min() < total else []
    for group, size in zip(drawn, sizes[drawn].tolist()):
        if size <= room:
            chosen.append(group)
            room -= size
    is_held = np.isin(groups, chosen)
    if chosen:
        whose = "the stream's first " if config.streaming else ""
        logger.info(
            f"No --eval_data: holding out {is_held.sum():,} of {whose}{total:,} rows for evaluation "
            f"(--eval_share {config.eval_share}, seed {config.seed})."
        )
    else:
        logger.warning("No --eval_data and no row to hold out: this run won't be evaluated.")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def count_seen(evaluated: np.ndarray | None, trained: np.ndarray | None) -> int | None:
    """None where it can't be known."""
    if evaluated is None or trained is None:
        return None
    if seen := int(np.isin(evaluated, trained).sum()):
        logger.warning(
            f"{seen:,} of {len(evaluated):,} evaluation rows are trained on too (seen_in_training)."
        )
    return seen


def save_inputs(run: Path, inputs: np.ndarray | None) -> None:
    """So that eval.py can count the rows that were trained on, without the training data."""
    if inputs is not None:
        with written_aside(run / INPUTS_FILE) as partial, partial.open("wb") as file:
            np.save(file, np.unique(inputs))


def load_inputs(model: Path) -> np.ndarray | None:
    file = run_around(model) / INPUTS_FILE
    try:
        return np.load(file) if file.is_file() else None
    except (ValueError, EOFError) as error:
        raise UserError(f"{file} is damaged ({error}). Delete it: only seen_in_training needs it.") from error
