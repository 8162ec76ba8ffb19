"""One pass over a split, for both scripts: every row is scored once, whatever the number of processes."""

import logging
import time
from collections import defaultdict
from itertools import groupby
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn

from evenstep import runs
from evenstep.config import Config
from evenstep.data.batches import GlobalBatch, batches_by_length
from evenstep.data.splits import Split, evaluation_split
from evenstep.distributed.choosing import backend_for
from evenstep.distributed.gathering import from_everyone, on_main, opened, parcel
from evenstep.errors import is_out_of_memory
from evenstep.fast.host import return_freed_memory
from evenstep.job import Job, load_metrics, make_task, refuse_different_data
from evenstep.loading import Loader, MicroBatch
from evenstep.reporting.overview import show_end, show_start
from evenstep.reporting.results import Evaluation, write_results
from evenstep.reporting.terminal import Bar
from evenstep.tasks.base import Line, Task

logger = logging.getLogger(__name__)

EXAMPLES_BETWEEN_GATHERS = 256  # for each process


class Scored(NamedTuple):
    example: int
    losses: dict[str, float]
    predicted: Any


def evaluate(job: Job, split: Split) -> Evaluation:
    """All processes get the metrics; only the main one gets the lines."""
    accelerator = job.accelerator
    everything: list[Scored] = []
    began, padded_tokens = time.perf_counter(), 0
    with (
        job.backend.evaluating(job.module, job.rebuild, job.task.generates) as module,
        Bar("Evaluating", len(split.examples), "example") as bar,
    ):
        device = next(module.eval().parameters()).device
        loader = Loader(job.task, job.planner(split, "eval", device.type), accelerator)
        batches = batches_by_length(split.examples, EXAMPLES_BETWEEN_GATHERS * accelerator.num_processes)
        for batch, share in loader.shares(batches):
            scored = score_share(job, module, loader, batch, share)
            padded_tokens += sum(micro.tokens for micro in share if micro.members)
            # Each carries its example's index, and filler was left out by it, so there is nothing to trim.
            gathered = accelerator.gather_for_metrics(parcel(accelerator, scored))
            if accelerator.is_main_process:
                everything += [one for of_process in opened(gathered) for one in of_process]
            bar.advance(len(batch.examples))
    return_freed_memory()
    seconds = time.perf_counter() - began
    lines: list[Line] = []
    metrics = on_main(accelerator, lambda: summarize(job.task, split, everything, lines))
    return Evaluation(metrics, lines, split.rows, seconds, padded_tokens)


@torch.no_grad()
def score_share(
    job: Job, module: nn.Module, loader: Loader, batch: GlobalBatch, share: list[MicroBatch]
) -> list[Scored]:
    device, backend = next(module.parameters()).device, job.backend
    finished: list[Any] = []
    while share:
        micro = share[0]
        try:
            if micro.members or backend.sharded:
                with backend.autocast():
                    inputs = send_to_device(micro.batch, device, non_blocking=True)
                    finished.append((micro.members, *module(inputs, len(micro.is_real), predict=True)))
                backend.launch()
            share = share[1:]
            continue
        except Exception as error:
            if not is_out_of_memory(error) or backend.lockstep or len(micro.members) <= 1:
                raise
        share = loader.cut_finer(batch, share, micro)

    scored = []
    for members, losses, predictions in finished:  # only now does the host wait for the device
        by_name = {name: values.tolist() for name, values in losses.items()}
        for place, (member, predicted) in enumerate(zip(members, predictions.tolist())):
            own = {name: values[place] for name, values in by_name.items()}
            scored.append(Scored(int(batch.ids[member]), own, predicted))
    return scored


def summarize(task: Task, split: Split, scored: list[Scored], lines: list[Line]) -> dict[str, float]:
    """Fill `lines` with a line for each row, in input order, and return the metrics."""
    scored.sort(key=lambda one: one.example)
    assert [one.example for one in scored] == list(range(len(split.examples))), "each example is scored once"
    rows, targets = split.examples.rows.tolist(), split.examples.targets.tolist()
    of_row = {index: list(group) for index, group in groupby(scored, key=lambda one: rows[one.example])}
    sums: dict[str, float] = defaultdict(float)
    for index, row in enumerate(split.rows):
        parts = of_row.get(index, [])
        line: Line = {"index": index} | (
            task.decode(row, [one.predicted for one in parts]) if parts else {"prediction": None}
        )
        if counted := [one for one in parts if targets[one.example]]:
            loss = sum(value for one in counted for value in one.losses.values())
            line["loss"] = loss / sum(targets[one.example] for one in counted)
        for one in counted:
            for name, value in one.losses.items():
                sums[name] += value
        lines.append(line | ({"line": row["_line"]} if split.has_gaps and "_line" in row else {}))
    if not (total := sum(targets)):
        return {}
    loss = sum(sums.values()) / total
    named = {f"loss_{name}": value / total for name, value in sums.items() if name}
    return {"loss": loss, **named, **task.measure(lines, loss), "examples": len(scored), "targets": total}


def evaluate_model(config: Config, accelerator: Accelerator) -> dict[str, float]:
    """What eval.py does."""
    backend = backend_for(accelerator, config)
    on_main(accelerator, lambda: runs.refuse_if_taken(config.output_dir, "Choose another --output_dir."))
    on_main(accelerator, lambda: load_metrics(config))
    task = make_task(config)
    split = evaluation_split(task)
    refuse_different_data(accelerator, split)
    job = Job.build(task, accelerator, backend)
    if task.untrained:
        logger.warning(
            f"{config.model} has no trained weights for {', '.join(task.untrained)}: they are random."
        )
    backend.prepare_to_evaluate(job.module)
    show_start(task, backend, None, split, None)
    folder = on_main(accelerator, lambda: runs.make_folder(config.output_dir, "eval"))

    evaluation = evaluate(job, split)
    padded = sum(from_everyone(accelerator, evaluation.padded_tokens))
    padding = 1 - int(split.examples.lengths.sum()) / padded if padded else 0
    remark = f", with {padding:.1%} padding" if padding > 0 else ""
    logger.info(f"Scored {len(split.examples):,} examples in {evaluation.seconds:.2f} s{remark}.")
    if accelerator.is_main_process:
        written = write_results(folder, task, evaluation, log=[])
        show_end(evaluation.metrics, folder, written, trained=False)
    return evaluation.metrics
