"""A metric that was asked for is produced, or the run fails. A trial on a few rows tells before it trains."""

import logging
import math
from typing import Any

import numpy as np
from accelerate.utils import send_to_device

from evenstep.config import Config
from evenstep.engine.data.cache import collecting_messages
from evenstep.engine.data.splits import Split
from evenstep.engine.model.module import Losses, TaskModule, by_example
from evenstep.lib.errors import UserError, listing
from evenstep.lib.extensions import extensions_of, overrides
from evenstep.lib.metrics import noting_scores
from evenstep.lib.probing import computing_in_float32, left_as_found
from evenstep.lib.source_code import PACKAGE
from evenstep.task import Data, Prediction, Task

logger = logging.getLogger(__name__)

FEW_ROWS, MORE_ROWS = 4, 200


def asked_metrics(task: Task, config: Config) -> list[str]:
    """Those of --metrics and of the user's own class. A built-in class's are only defaults."""
    declaring = next(kind for kind in type(task).__mro__ if "metrics" in vars(kind))
    is_own = "metrics" in vars(task) or not declaring.__module__.startswith(f"{PACKAGE.name}.")
    if config.max_new_tokens == 0 and "metrics" not in config.given:  # the loss alone was asked for
        return []
    return [*(task.metrics if is_own else ()), *(config.metrics or ())]


def measure(task: Task, config: Config, lines: list[Prediction], loss: float) -> dict[str, float]:
    """The task's `measure`, held to what was asked for."""
    with noting_scores() as computed:
        metrics = task.measure(lines, loss)
    absent = [name for name in asked_metrics(task, config) if name not in metrics]
    if missing := [name for name in absent if name not in computed]:
        if config.max_new_tokens == 0:
            raise UserError(f"--max_new_tokens 0 leaves no text for {listing(missing)} to score. Raise it.")
        cause = "no row's line has a `label` to compare its `prediction` with"
        if any("label" in line for line in lines):
            cause = "its `measure` doesn't pass the predictions on to super().measure"
        raise UserError(
            f"This task can't give {listing(missing)}: {cause}. Leave that metric out, or have the task's "
            "`decode` return `prediction` and `label` for the default `measure`."
        )
    if undefined := [name for name in absent if not computed[name]]:
        logger.warning(f"{listing(undefined)} is undefined for these labels and predictions.")
    return metrics | dict.fromkeys(undefined, math.nan)


def try_metrics(module: TaskModule, config: Config, held_out: Split | None) -> None:
    if config.metrics and not held_out:
        raise UserError("--metrics needs rows to evaluate: give --eval_data, or raise --eval_share.")
    if not (held_out and asked_metrics(module.task, config)):
        return
    for count in (FEW_ROWS, MORE_ROWS):  # a metric may refuse a few rows only because they have one class
        try:
            with collecting_messages():
                measure(module.task, config, predict_rows(module, held_out, count), loss=1.0)
            return
        except UserError:
            if count == MORE_ROWS:
                raise
        except Exception:  # the task's own code may need more rows than these, or a trained model
            return


def predict_rows(module: TaskModule, split: Split, count: int) -> list[Prediction]:
    """The lines of some labelled rows, taken at even distances."""
    task, examples, lines = module.task, split.examples, []
    labelled = np.unique(examples.with_targets().rows)
    for row in labelled[:: -(-len(labelled) // count)].tolist():
        loaded = (task.load(data, None) for data in examples.take(np.flatnonzero(examples.rows == row)).data)
        predicted = [by_example(try_example(module, data)[1])[0] for data in loaded]
        lines.append({"index": row} | task.decode(split.rows[row], predicted) | {"loss": 1.0})
    return lines


def try_example(module: TaskModule, data: Data, predict: bool = True) -> Any:
    with left_as_found(module), computing_in_float32(module.eval()):
        batch = module.fast_paths.complete(module.task.collate([data], None))
        return module(send_to_device(batch, next(module.parameters()).device), 1, predict)


def check_loss_counts(module: TaskModule, split: Split) -> None:
    """Refuse a count for a loss that doesn't exist, and named losses whose counts can't be known."""
    task, declares = module.task, overrides(module.task, "loss_counts")
    doubt = extensions_of(task).doubtful_count()
    if not ((declares or doubt) and len(labelled := split.examples.with_targets())):
        return
    data = task.load(labelled.data[0], None)
    counts: dict[str, float] = task.loss_counts(data)
    losses: Losses = try_example(module, data, predict=False)
    if unknown := counts.keys() - losses.keys():
        raise UserError(
            f"`loss_counts` names {listing(unknown)}, but `loss` returns {listing(filter(None, losses))} by "
            "name. Use the same names in both."
        )
    if len(losses) > 1 and not declares:
        raise UserError(
            f"The losses {listing(losses)} would each be divided by {doubt}. One that is meant for each item "
            "would then have too little weight. Name those in the task: def loss_counts(self, data): return "
            f'{{"{list(losses)[-1]}": 1}}. If there is none, return {{}}.'
        )
