"""From the sources to a training and an evaluation split, encoded and cached."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator

from evenstep.config import Config
from evenstep.engine.data.cache import Entry, Stored, remove_unused
from evenstep.engine.data.cache_keys import cached_for_task, encoder_key, key_for, linked_files
from evenstep.engine.data.examples import CHUNK, Examples, chunks, encode_rows
from evenstep.engine.data.global_batches import GlobalBatch, global_batches, up_to
from evenstep.engine.data.originals import Originals, find_originals
from evenstep.engine.data.overlap import as_hashes, count_seen, hash_inputs, hold_out, input_key, load_inputs
from evenstep.engine.data.sources import Role, make_source, refuse_idle_reading_flags
from evenstep.engine.data.stream import Stream, rows_digest
from evenstep.engine.distributed.gathering import from_everyone, on_main
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import extensions_of, overrides
from evenstep.lib.host import collecting_rarely
from evenstep.lib.metrics import load_metric
from evenstep.lib.readers import Reader, Row, Source, locate_row, read_rows, signature
from evenstep.lib.storage import digest
from evenstep.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    rows: Sequence[Row]
    digest: str
    """Of their content, to tell whether the data has changed."""

    has_gaps: bool = False
    """Whether rows of the file are missing, so that an index no longer tells the line."""

    key: str | None = None
    """Their key in the cache, if another run may reuse them."""

    inputs: np.ndarray | None = None
    """A hash of each row's input. `loose_inputs` disregards case and spacing."""

    loose_inputs: np.ndarray | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """See `Reader.columns`."""

    is_whole: bool = True
    """Whether they stand for all of their source."""

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"rows": len(self.rows), "digest": self.digest}

    @property
    def places(self) -> list[Any]:
        """Where they and their files lie. The digest leaves that out, but examples may hold it."""
        paths = (str(value) for row in self.rows for value in row.values() if isinstance(value, Path))
        return [self.rows[0].get("_file"), *paths]

    def first(self, count: int | None) -> "Rows":
        """For --max_train_samples and --max_eval_samples."""
        if count is None or count >= len(self.rows):
            return self
        return replace(self.take(np.arange(count)), has_gaps=self.has_gaps)

    def take(self, indices: np.ndarray) -> "Rows":
        rows = self.rows[indices] if isinstance(self.rows, Stored) else [self.rows[i] for i in indices]
        which = digest(self.digest, indices.astype("<i8"))
        exact, loose = (None if one is None else one[indices] for one in (self.inputs, self.loose_inputs))
        key = self.key and digest(self.key, which)
        return Rows(rows, which, has_gaps=True, key=key, inputs=exact, loose_inputs=loose, is_whole=False)


@dataclass(frozen=True)
class Split(Rows):
    examples: Examples = Examples.of([])
    stream: Stream | None = None
    """With --streaming, the rows and the examples are those of the first block only."""

    originals: Originals | None = None
    """Of an evaluation split, on the main process."""

    seen_in_training: int | None = None
    surveyed: dict[str, Any] = field(default_factory=dict)
    """Of a training split: what the task's `survey` found."""

    others: dict[str, "Split"] = field(default_factory=dict)
    """Of the first evaluation set: the rest, by name."""

    of_all_rows: dict[str, Any] | None = None
    """The fingerprint from before --max_eval_samples, which may change while the rows stay."""

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self.of_all_rows or super().fingerprint

    def longest(self, task: Task) -> int:
        """The length of the longest example. A stream's may be yet to come."""
        return max(int(self.examples.lengths.max(initial=1)), (self.stream and task.max_length) or 1)

    def total_steps(self, config: Config) -> int | None:
        """None for a stream that runs until it ends."""
        if config.max_steps > 0:
            return config.max_steps
        per_epoch = math.ceil(len(self.examples.with_targets()) / config.batch_size)
        return None if self.stream else math.ceil(round(per_epoch * (config.num_train_epochs or 0), 6))

    def batches(self, config: Config, done: int, position: dict[str, Any] | None) -> Iterator[GlobalBatch]:
        """The global batches that are left after `done` steps."""
        total = self.total_steps(config)
        left = None if total is None else max(total - done, 0)
        if self.stream:
            return up_to(left, self.stream.global_batches(position))
        return up_to(left, global_batches(self.examples.with_targets(), config, done))


def load_rows(task: Task, config: Config, source: Source) -> Rows:
    if source.streaming:
        block = Stream(task, config, source).first_block()
        size = Path(source.path).stat().st_size if Path(source.path).is_file() else None
        exact, loose = hash_inputs(task, block)
        columns = {} if overrides(task, "read") else read_rows(source, task.layouts).columns
        rows = Rows(
            block, digest(rows_digest(block), size), inputs=exact, loose_inputs=loose, columns=columns
        )
    else:
        rows = read_through_cache(task, config, source)
    if not rows.rows:
        raise UserError(f"{source.path} has no rows to use. Check --{source.role}_data.")
    return rows


def read_through_cache(task: Task, config: Config, source: Source) -> Rows:
    def make(summary: dict[str, Any]) -> Iterator[Entry]:
        reader, summary["digest"], summary["linked"] = task.read(source), "", []
        for chunk in chunks(task.regroup(reader), CHUNK):
            summary["digest"] = digest(summary["digest"], rows_digest(chunk))
            summary["linked"].append(linked_files(chunk))
            yield from ((row, input_key(task.input_of(row))) for row in chunk)
        summary["skipped"] = getattr(reader, "skipped", 0)
        summary["columns"] = reader.columns if isinstance(reader, Reader) else {}

    def is_current(stored: Stored) -> bool:
        linked = stored.summary["linked"]
        return not any(linked) or linked == list(map(linked_files, chunks(stored, CHUNK)))

    # There is no telling what a task's own reader reads, so its rows are never reused.
    content = None if overrides(task, "read") else signature(source)
    regrouping = encoder_key(task, config) if overrides(task, "regroup") else None
    key = content and key_for(task, config, "rows", content, asdict(source), regrouping)
    stored = cached_for_task(key, config, make, is_current)
    summary, (exact, loose) = stored.summary, as_hashes(stored.numbers)
    key = key and digest(key, summary["digest"])
    return Rows(stored, summary["digest"], summary["skipped"] > 0, key, exact, loose, summary["columns"])


@collecting_rarely()
def load_splits(
    task: Task, config: Config, accelerator: Accelerator | None = None
) -> tuple[Split, Split | None]:
    """The training split, and the evaluation split if there is one. A lone process needs no accelerator."""
    on_main(accelerator, lambda: load_metrics(config))
    refuse_idle_reading_flags(task, config)
    rows = load_rows(task, config, source := make_source(task, config, "train"))
    config.trained_on = rows.columns
    surveyed = config.resumed.get("surveyed") or on_main(accelerator, lambda: task.survey(rows.rows))
    held: np.ndarray = np.array([], dtype=int)
    if config.eval_data or extensions_of(task).eval_sample:
        eval_rows = load_rows(task, config, source := make_source(task, config, "eval"))
    else:
        kept, held = hold_out(len(rows.rows), rows.loose_inputs, config)
        rows, eval_rows = rows.take(kept), rows.take(held)
    rows = rows.first(config.max_train_samples)
    task.state = on_main(accelerator, lambda: fitted_state(task, config, rows.rows, surveyed))
    train = replace(encode(task, config, rows, "train"), surveyed=surveyed)
    if config.streaming:
        repeats = eval_rows.loose_inputs if len(held) and config.rules.holds_out_repeats_together else None
        stream = Stream(task, config, make_source(task, config, "train"), frozenset(held.tolist()), repeats)
        train = replace(train, stream=stream, inputs=None)  # most of them are yet to come
    if config.keeps_best and not eval_rows.rows:
        raise UserError("The best model is chosen by evaluating: give --eval_data, or raise --eval_share.")
    refuse_different_data(accelerator, rows)
    trained = rows.inputs if len(held) else train.inputs
    held_out = to_evaluate(task, config, eval_rows, source, trained, accelerator) if eval_rows.rows else None
    remove_unused()
    return train, held_out


def fitted_state(task: Task, config: Config, rows: Sequence[Row], surveyed: dict[str, Any]) -> dict[str, Any]:
    """A saved model keeps its state, because its weights were trained with that vocabulary.

    A pretrained one has its own tokenizer, so its state follows the new data. A resumed run is never
    fitted again, since training a tokenizer, for one, need not give the same result twice.
    """
    state = task.state
    if not state or (extensions_of(task).is_pretrained and not config.resumed):
        task.state = dict(surveyed)  # `fit` may use the labels
        state = task.fit(rows) or {}
    try:
        json.dumps(state)
    except TypeError as error:
        raise UserError(
            f"What `fit` returns is saved as JSON. {error}: convert it, as with .tolist()."
        ) from error
    return surveyed | state if surveyed else state


@collecting_rarely()
def load_eval_split(task: Task, config: Config, accelerator: Accelerator) -> Split:
    """For eval.py: --eval_data or, for a run that held rows out, those same rows."""
    rows, trained = None, None
    on_main(accelerator, lambda: load_metrics(config))
    refuse_idle_reading_flags(task, config)
    if config.eval_data or extensions_of(task).eval_sample:
        rows = load_rows(task, config, source := make_source(task, config, "eval", needs_labels=False))
        trained = load_inputs(Path(str(config.model)))
    elif config.train_data or "train_data" in config.inherited:
        rows = load_rows(task, config, source := make_source(task, config, "train"))
        kept, held = hold_out(len(rows.rows), rows.loose_inputs, config)
        is_of_run = "train_data" in config.inherited
        kept = kept[: config.max_train_samples]
        trained = rows.take(kept).inputs if is_of_run else load_inputs(Path(str(config.model)))
        rows = rows.take(held)
    if not (rows and rows.rows):
        raise UserError("There is nothing to evaluate on: give --eval_data.")
    return to_evaluate(task, config, rows, source, trained, accelerator)


def to_evaluate(
    task: Task,
    config: Config,
    rows: Rows,
    source: Source,
    trained: np.ndarray | None,
    accelerator: Accelerator | None,
) -> Split:
    """With the further evaluation sets as its `others`. `trained` are the hashes of the training inputs."""

    def prepared(whole: Rows, source: Source) -> Split:
        refuse_different_data(accelerator, whole)
        rows, originals = whole.first(config.max_eval_samples), None
        if accelerator is not None and accelerator.is_main_process:
            originals = find_originals(
                source, task.layouts, rows.rows, rows.key, rows.has_gaps, rows.is_whole
            )
        split = encode(task, config, rows, "eval")
        if not split.examples.targets.any():
            refuse_unlabelled(config, source)
        seen = count_seen(rows.inputs, trained)
        return replace(split, originals=originals, seen_in_training=seen, of_all_rows=whole.fingerprint)

    first = prepared(rows, source)
    for name in config.other_sets:
        with config.on_eval_set(name):
            source = make_source(task, config, "eval", needs_labels=config.trains)
            first.others[name] = prepared(load_rows(task, config, source), source)
    return first


def refuse_unlabelled(config: Config, source: Source) -> None:
    if config.trains:
        raise UserError(f"{source.path} has no labels. To predict them, give it to eval.py after training.")
    if config.metrics and "metrics" in config.given:
        raise UserError(f"{source.path} has no labels for --metrics. Leave that out, or give --label_column.")


def load_metrics(config: Config) -> None:
    """Done early, so that a mistyped name doesn't fail only after training."""
    for name in config.metrics or ():
        load_metric(name)


def refuse_different_data(accelerator: Accelerator | None, *splits: Rows) -> None:
    if len(set(from_everyone(accelerator, tuple(split.digest for split in splits)))) > 1:
        raise UserError(
            "The processes read different data. Give every machine the same files, and seed whatever a "
            "task's `read` draws at random."
        )


def encode(task: Task, config: Config, rows: Rows, role: Role) -> Split:
    if isinstance(rows.rows, Stored):
        key = key_for(
            task,
            config,
            "examples",
            rows.digest,
            rows.key or rows.places,
            encoder_key(task, config),
            task.state,
        )
        stored = cached_for_task(key, config, lambda summary: encode_rows(rows.rows, task))
        examples = Examples(stored, stored.numbers) if len(stored) else Examples.of([])
    else:
        examples = Examples.of(encode_rows(rows.rows, task))

    what = f"{len(rows.rows):,} {'training' if role == 'train' else 'evaluation'} rows"
    limit, target_name = f"--max_length ({task.max_length})", extensions_of(task).target_name
    if truncated := len(examples.truncated_rows()):
        logger.warning(f"{truncated:,} of {what} are longer than {limit}, and were truncated.")
    empty = examples.rows_without_targets(labelled_only=role == "eval")
    if not len(examples) or (len(empty) and not examples.targets.any()):
        advice = f"raise {limit}, or check the data" if truncated else "check the data"
        raise UserError(f"No {target_name} is left in any of the {what}: {advice}.")
    if len(empty):
        within = f" left within {limit}" if np.isin(empty, examples.truncated_rows()).all() else ""
        logger.warning(
            f"{len(empty):,} of {what} have no {target_name}{within}, and add nothing to the loss. "
            f"The first is {locate_row(rows.rows[int(empty[0])])}."
        )
    if role == "eval" and examples.targets.any() and (count := len(examples.unlabelled_rows())):
        logger.info(f"{count:,} of {what} have no label: they are predicted, but not scored.")
    task.review_split(rows.rows, examples.data)
    return Split(rows.rows, rows.digest, rows.has_gaps, inputs=rows.inputs, examples=examples)
