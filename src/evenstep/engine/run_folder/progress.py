"""How far a run has come. Every process works it out from the same numbers, and a checkpoint holds it."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from evenstep.config import Config
from evenstep.engine.data.global_batches import GlobalBatch
from evenstep.engine.run_folder.best_metric import metric_name, prefers_greater
from evenstep.lib.errors import Stopped

logger = logging.getLogger(__name__)

MOST_SKIPPED = 5
MOST_SKIPPED_IN_FP16 = 20  # its loss scale starts high on purpose, and halves with each overflow


@dataclass
class Progress:
    step: int = 0
    """Steps done. With the seed, this is the position in the data."""

    position: dict[str, Any] | None = None
    """The position in a stream."""

    skipped_in_a_row: int = 0
    awaits_evaluation: bool = False
    """The last step is saved before it is evaluated, so its checkpoint doesn't say whether it is the best."""

    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False

    def advance(self, batch: GlobalBatch, skipped: bool) -> None:
        self.step, self.position, self.awaits_evaluation = self.step + 1, batch.position, batch.is_last
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0

    def stop_if_diverged(self, bad_rows: str, fp16: bool) -> None:
        """`bad_rows` names those whose loss was not finite in this step."""
        count, cause = self.skipped_in_a_row, f" The loss is not finite for {bad_rows}." if bad_rows else ""
        is_untrained = count == self.step and self.awaits_evaluation
        if is_untrained or count >= (MOST_SKIPPED_IN_FP16 if fp16 else MOST_SKIPPED):
            raise Stopped(
                f"Error: the gradient was not finite (NaN or infinite) in {count} steps in a row. None was "
                f"applied or saved.{cause} Lower --learning_rate, use bf16 in place of fp16, or look for bad "
                "values with train.py --check."
            )
        if count or cause:
            skipped = " was skipped: its gradient is not finite" if count else ""
            logger.warning(f"Step {self.step}{skipped}.{cause}")

    def track_best(self, metrics: dict[str, float], config: Config) -> None:
        """Update the best step, and whether to stop early. A metric that is undefined is no improvement."""
        was_last, self.awaits_evaluation = self.awaits_evaluation, False
        if not config.keeps_best:
            return
        name = metric_name(config)
        value, sign = metrics.get(name, math.nan), 1 if prefers_greater(config) else -1
        if not math.isfinite(value):
            logger.warning(f"The {name} at step {self.step} is undefined, so that step can't be the best.")
        if math.isfinite(value) and (self.best_value is None or sign * value > sign * self.best_value):
            self.best_step, self.best_value, self.evaluations_since_best = self.step, value, 0
        elif config.evaluates_after(self.step, ends_epoch=True):  # only scheduled evaluations use up patience
            self.evaluations_since_best += 1
        self.update_stopping(config)
        if self.stopped_early and not was_last:
            logger.info(f"Stopping early: no better {name} in {self.evaluations_since_best} evaluations.")

    def update_stopping(self, config: Config) -> None:
        self.stopped_early = self.evaluations_since_best >= (config.early_stopping_patience or math.inf)
