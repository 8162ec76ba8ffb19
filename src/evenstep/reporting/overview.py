"""What the terminal says before a loop and after it."""

import logging
from pathlib import Path

from rich import box
from rich.table import Table

from evenstep.data.global_batches import GlobalBatch, global_batches
from evenstep.data.micro_batches import Loader
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.distributed.process import same_launch
from evenstep.errors import listing, printable
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.promise import describe_dependence, warn_of_cut
from evenstep.reporting.report import shorten
from evenstep.reporting.report_tables import spread_rows
from evenstep.reporting.terminal import console, is_shown, number
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

ANSWERS_SHOWN = 3


def show_start(
    task: Task, backend: Backend, train: Split | None, held_out: Split | None, loader: Loader | None
) -> None:
    config = task.config
    new = f"; new layers: {listing(task.untrained, 3)}" if task.untrained else ""
    model = config.model or task.default_model or "built by the task"
    overview = {
        "Task": config.task,
        "Model": f"{model}{' with LoRA' * config.lora}{new}",
        "Devices": backend.describe(),
        "Rows": ", ".join(
            size_of(one, use) for one, use in ((train, "train"), (held_out, "evaluate")) if one
        ),
    }
    if train and loader:
        steps = train.total_steps(config)
        length = f"{steps:,} steps" if steps else "until the stream ends"
        overview["Batch"] = f"{config.batch_size:,} examples a step over all processes; {length}"
        first = next(global_batches(train.examples.with_targets(), config, 0))
        overview["Cut"] = describe_cut(loader, first)
    overview |= task.decided
    if task.fast_paths:
        overview["Fast"] = describe_fast_paths(task.fast_paths)
    overview["Result"] = describe_dependence(task, training=bool(train))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in overview.items():
        if console.is_terminal:
            table.add_row(name, printable(text))
        else:
            logger.info(f"{name:<8} {text}")
    if console.is_terminal and is_shown():
        console.print("", table, "")
    if train and loader:
        warn_of_cut(task, loader, first)
    if train and config.eval_steps and config.evaluates != "steps":
        logger.warning(f"--eval_steps does nothing, since --eval_strategy is {config.evaluates}, not steps.")


def size_of(split: Split, purpose: str) -> str:
    if split.stream:
        return f"a stream to {purpose}"
    examples = f" ({len(split.examples):,} examples)" if len(split.examples) != len(split.rows) else ""
    return f"{len(split.rows):,} to {purpose}{examples}"


def describe_fast_paths(outcomes: dict[str, str | None]) -> str:
    used = ", ".join(name for name, reason in outcomes.items() if not reason) or "none"
    return "; ".join([used, *(f"not {name}, as {reason}" for name, reason in outcomes.items() if reason)])


def describe_cut(loader: Loader, batch: GlobalBatch) -> str:
    planner = loader.planner
    if planner.ladder:
        return f"micro-batches of a fixed shape, {planner.ladder.describe()}"
    plans = [loader.plan(batch, process) for process in range(min(planner.processes, 4))]
    sizes = " | ".join(
        "+".join(str(len(cut.members)) for cut in cuts[:6]) + "..." * (len(cuts) > 6) for cuts in plans
    )
    how = "packed without padding" if planner.packed else "grouped by length"
    if planner.virtual_devices:
        how = f"{planner.virtual_devices} fixed groups"
    each = " by process" * (planner.processes > 1)
    return f"{how}; step 1 as micro-batches of {sizes}{' | ...' * (planner.processes > 4)}{each}"


def show_speed(evaluation: Evaluation) -> None:
    examples = evaluation.split.examples
    padding = 1 - int(examples.lengths.sum()) / max(evaluation.padded_tokens, 1)
    remark = f", with {padding:.1%} padding" if 0 < padding < 1 else ""
    logger.info(f"Scored {len(examples):,} examples in {evaluation.seconds:.2f} s{remark}.")


def show_answers(task: Task, evaluation: Evaluation) -> None:
    for line in spread_rows(evaluation.predictions, ANSWERS_SHOWN) if task.generates else ():
        texts = task.describe(evaluation.row_at(line["index"])), line["prediction"]
        asked, answer = (shorten(" ".join(str(text).split())) for text in texts)
        logger.info(f"\n> {asked}\n{answer}")


def show_end(metrics: dict[str, float], folder: Path, files: list[str], *, trained: bool) -> None:
    if metrics and is_shown():
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("Metric")
        table.add_column("Value", justify="right")
        for name, value in metrics.items():
            table.add_row(printable(name), number(value))
        console.print(table)
    logger.info(f"Saved in {folder}:\n  {'  '.join(files)}")
    if trained:
        command = same_launch("eval", "--model", str(folder), "--eval_data", "YOUR_FILE")
        if is_shown():  # not wrapped at a space, so that it can be copied
            console.print("Next, open report.html, or try the model on your own rows:")
            console.print(f"  {command}", soft_wrap=True)
    elif "report.html" in files:
        logger.info("Next, open report.html.")
