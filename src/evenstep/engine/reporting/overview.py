"""What the terminal says before a loop and after it."""

import logging
from pathlib import Path

from rich import box
from rich.table import Table

from evenstep.config import Config
from evenstep.engine.batching.loader import Loader
from evenstep.engine.data.global_batches import GlobalBatch, global_batches
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.model.module import TaskModule
from evenstep.engine.model.virtual_devices import virtual_devices
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.report import shorten
from evenstep.engine.reporting.report_tables import spread_rows
from evenstep.lib.errors import listing, plural, printable
from evenstep.lib.extensions import DECODING, extensions_of
from evenstep.lib.terminal import console, is_shown, number
from evenstep.task import Task

logger = logging.getLogger(__name__)

ANSWERS_SHOWN = 3
FEW_ROWS = 4  # for BatchNorm


def show_start(
    module: TaskModule, config: Config, backend: Backend, held_out: Split | None, loader: Loader | None = None
) -> None:
    """`loader` is that of the training data."""
    task, extensions, train = module.task, extensions_of(module.task), loader.split if loader else None
    model = config.model or extensions.default_model or "built by the task"
    model += " in 4 bits" if extensions.is_quantized else ""
    model += " with LoRA" if config.lora else ""
    model += f"; new layers: {listing(extensions.untrained, 3)}" if extensions.untrained else ""
    overview = {
        "Task": config.task,
        "Model": model,
        "Devices": backend.describe(),
        "Rows": ", ".join(
            size_of(one, use) for one, use in ((train, "train"), (held_out, "evaluate")) if one
        ),
    }
    for name, other in held_out.others.items() if held_out else ():
        overview["Rows"] += f", {size_of(other, f'evaluate as {name}')}"
    if train and loader:
        steps = train.total_steps(config)
        length = f"{steps:,} steps" if steps else "until the stream ends"
        overview["Batch"] = f"{config.batch_size:,} examples a step over all processes; {length}"
        first = next(global_batches(train.examples.with_targets(), config, 0))
        overview["Split"] = describe_split(loader, first)
    overview |= task.decided
    outcomes = dict(module.fast_paths.outcomes)
    if held_out and (reason := backend.why_on_host(module)):
        overview["Slow"] = f"evaluation decodes on the host's CPU, as {reason}"
        outcomes.pop(DECODING, None)
    if outcomes:
        overview["Fast"] = describe_fast_paths(outcomes)
    overview["Result"] = describe_dependence(module, config, training=bool(train))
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
    warn_about_virtual_devices(module, config, backend.accelerator.num_processes, training=bool(train))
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


def describe_split(loader: Loader, batch: GlobalBatch) -> str:
    planner = loader.planner
    if planner.buckets:
        return f"micro-batches of a fixed shape, {planner.buckets.describe()}"

    def sizes_of(process: int) -> str:
        sizes = [str(len(part.members)) for part in loader.plan(batch, process)]
        return "+".join(sizes[:6]) + ("..." if len(sizes) > 6 else "")

    sizes = " | ".join(map(sizes_of, range(min(planner.processes, 4))))
    sizes += " | ..." if planner.processes > 4 else ""
    sizes += " by process" if planner.processes > 1 else ""
    how = "packed without padding" if planner.packed else "grouped by length"
    if planner.virtual_devices:
        how = plural(planner.virtual_devices, "virtual device")
    return f"{how}; step 1 as micro-batches of {sizes}"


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


def show_end(metrics: dict[str, float], folder: Path, files: list[str], command: str = "") -> None:
    """`command` is that of eval.py, after training."""
    if metrics and is_shown():
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("Metric")
        table.add_column("Value", justify="right")
        for name, value in metrics.items():
            table.add_row(printable(name), number(value))
        console.print(table)
    logger.info(f"Saved in {folder}:\n  {'  '.join(files)}")
    if command:
        if is_shown():  # not wrapped at a space, so that it can be copied
            what = "try the model on your own rows" if "--eval_data" in command else "score the model again"
            console.print(f"Next, open report.html, or {what}:")
            console.print(f"  {command}", soft_wrap=True)
    elif "report.html" in files:
        logger.info("Next, open report.html.")


def describe_dependence(module: TaskModule, config: Config, training: bool) -> str:
    found, devices = module.dependence[training], virtual_devices(module, config, training)
    adds_a_loss = extensions_of(module.task).model_aux_loss
    causes = {
        "unkeyed random numbers": found.unkeyed,
        "BatchNorm": found.batch_norm,
        "a coupled loss": found.coupling or (devices and adds_a_loss),
    }
    named = " and ".join(cause for cause, is_there in causes.items() if is_there)
    if found.other:
        text = f"may depend on the devices, through {found.other}"
    elif named and not devices:
        text = f"varies with the number of devices, through {named}"
    else:
        text = (
            f"the same on any number {'of devices of this kind' if found.unkeyed else 'and kind of devices'}"
        )
        text += "; random numbers are keyed by example" if found.layout.axes and not found.unkeyed else ""
        text += f"; {plural(devices, 'virtual device')} for {named}" if devices and named else ""
    if found.avoids_padding:
        text += ". Padding or a longer neighbour would change it, so each micro-batch has one length"
    if adds_a_loss and not devices:
        text += ". The model adds a loss of its own, so each micro-batch has one example"
    return text


def warn_about_virtual_devices(module: TaskModule, config: Config, processes: int, training: bool) -> None:
    if not (devices := virtual_devices(module, config, training)):
        return
    if processes > devices:
        logger.warning(
            f"{processes} processes share {plural(devices, 'virtual device')}, so some are idle. To use them "
            f"all, start a run with --virtual_devices {processes}, whose micro-batches are smaller."
        )
    if module.dependence[training].batch_norm and (rows := config.batch_size // devices) < FEW_ROWS:
        logger.warning(
            f"BatchNorm takes its statistics from as few rows as {max(rows, 1)}, which makes them noisy. "
            "Raise --batch_size, use fewer --virtual_devices, or freeze BatchNorm."
        )
