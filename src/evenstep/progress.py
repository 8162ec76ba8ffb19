"""How far a run has come. Every process works it out from the same numbers, and a checkpoint holds it."""

import math
from dataclasses import dataclass
from typing import Any

from evenstep.config import Config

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

    def compare(self, value: float | None, config: Config) -> None:
        """Note an evaluation. A metric that is undefined is no improvement."""
        greater = config.greater_is_better
        if greater is None:
            greater = not set(config.metric_for_best_model.split("_")) & set(LOWER_IS_BETTER)
        sign = 1 if greater else -1
        defined = value is not None and math.isfinite(value)
        if defined and (self.best_value is None or sign * (value or 0) > sign * self.best_value):
            self.best_step, self.best_value, self.evaluations_since_best = self.step, value, 0
        else:
            self.evaluations_since_best += 1
        self.stopped_early = self.evaluations_since_best >= (config.early_stopping_patience or math.inf)
