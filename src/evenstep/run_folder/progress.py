"""How far a run has come. Every process works it out from the same numbers, and a checkpoint holds it."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from evenstep.errors import Stopped, UserError
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

MOST_SKIPPED = 5
MOST_SKIPPED_IN_FP16 = 20  # its loss scale starts high on purpose, and halves with each overflow
LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae", "error", "wer", "cer", "ter")


@dataclass
class Progress:
    step: int = 0
    """Steps done. With the seed, this is the position in the data."""

    position: dict[str, Any] | None = None
    """The position in a stream."""

    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False

    def advance(self, position: dict[str, Any] | None, skipped: bool) -> None:
        self.step, self.position = self.step + 1, position
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if skipped:
            logger.warning(f"Step {self.step} was skipped: its gradient is not finite.")

    def stop_if_diverged(self, fp16: bool) -> None:
        if self.skipped_in_a_row >= (MOST_SKIPPED_IN_FP16 if fp16 else MOST_SKIPPED):
            raise Stopped(
                f"Error: the gradient was not finite (NaN or infinite) in {self.skipped_in_a_row} steps "
                "in a row. None was applied or saved. Lower --learning_rate, use bf16 in place of fp16, or "
                "look for bad values with train.py --check."
            )

    def track_best(self, metrics: dict[str, float], task: Task, *, is_last: bool = False) -> None:
        """Update the best step, and whether to stop early. A metric that is undefined is no improvement."""
        config, name = task.config, task.config.metric_for_best_model.removeprefix("eval_")
        if not config.keeps_best:
            return
        if name not in (*metrics, *task.metrics, *(config.metrics or ())):
            raise UserError(f"--metric_for_best_model must be one of {', '.join(metrics)}, not {name}.")
        value, greater = metrics.get(name), config.greater_is_better
        if greater is None:
            greater = not set(config.metric_for_best_model.split("_")) & set(LOWER_IS_BETTER)
        sign = 1 if greater else -1
        defined = value is not None and math.isfinite(value)
        if defined and (self.best_value is None or sign * (value or 0) > sign * self.best_value):
            self.best_step, self.best_value, self.evaluations_since_best = self.step, value, 0
        else:
            self.evaluations_since_best += 1
        self.stopped_early = self.evaluations_since_best >= (config.early_stopping_patience or math.inf)
        if self.stopped_early and not is_last:
            logger.info(f"Stopping early: no better {name} in {self.evaluations_since_best} evaluations.")
