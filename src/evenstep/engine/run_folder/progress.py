"""How far a run has come, and which step was best. All processes agree on it, and a checkpoint holds it."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.config import Config
from evenstep.engine.data.global_batches import GlobalBatch
from evenstep.lib.errors import Stopped, UserError
from evenstep.lib.metrics.inputs import INPUTS_OF
from evenstep.lib.stored_runs import newest_progress
from evenstep.task import Task

logger = logging.getLogger(__name__)

MOST_SKIPPED = 5
MOST_SKIPPED_IN_FP16 = 20  # its loss scale starts high on purpose, and halves with each overflow
ONE_SCORE = INPUTS_OF.keys() - {"rouge", "seqeval"}
LOWER_IS_BETTER = re.compile(
    r".*loss|perplexity|ppl|nll|.*entropy|bp[bc]|n?r?msl?e|m(ed)?ae|[sw]?mape|mase|err(ors?)?|[wct]er"
    r"|distance|deviance|divergence|kl|brier|ece|fid|fpr|fnr|eer"
)
HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?|f1|precision|recall|.*bleu|chrf|rouge.*|pearsonr?|spearmanr?|.*auc|correlation"
    r"|auroc|mcc|r2|m?iou|dice|meteor|ndcg|mrr"
)
QUALIFIER = re.compile(r"rate|score|micro|macro|weighted|mean|at|(top)?\d+")
NEGATION = re.compile(r"neg(ative)?|inverse|minus")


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

    unlogged_loss: float = 0.0
    unlogged_steps: int = 0
    """Since the last logged step: the sum of the finite losses, and their number."""

    def advance(self, batch: GlobalBatch, loss: float, skipped: bool) -> None:
        self.step, self.position, self.awaits_evaluation = self.step + 1, batch.position, batch.is_last
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if math.isfinite(loss):
            self.unlogged_loss, self.unlogged_steps = self.unlogged_loss + loss, self.unlogged_steps + 1

    def take_mean_loss(self) -> float:
        """The mean since it was last taken."""
        mean = self.unlogged_loss / self.unlogged_steps if self.unlogged_steps else math.nan
        self.unlogged_loss, self.unlogged_steps = 0.0, 0
        return mean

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


def check_best_metric(task: Task, config: Config, evaluate: Callable[[], dict[str, float]]) -> None:
    """Refuse a wrong name before training. For rouge or a task's own scores, that takes an evaluation."""
    name = metric_name(config)
    has_chosen = config.resume and newest_progress(Path(str(config.output_dir))).get("best_step")
    if has_chosen or not config.keeps_best:
        return
    is_known = name == "loss" or name in ONE_SCORE & {*task.metrics, *(config.metrics or ())}
    if not is_known and name not in (metrics := evaluate()):
        raise UserError(f"--metric_for_best_model must be one of {', '.join(metrics)}, not {name}.")
    prefers_greater(config)  # which refuses a name of unknown direction: better now than after training


def metric_name(config: Config) -> str:
    return config.metric_for_best_model.removeprefix("eval_")


def prefers_greater(config: Config) -> bool:
    """A name's last word tells what it measures: `distance_correlation` is a correlation."""
    if config.greater_is_better is not None:
        return config.greater_is_better
    words = re.split(r"[\W_]+", (name := metric_name(config)).lower())
    if name in ("exact_match", "hit_length_limit"):
        return name == "exact_match"
    last = "loss" if words[0] == "loss" else next((w for w in words[::-1] if not QUALIFIER.fullmatch(w)), "")
    if any(map(NEGATION.fullmatch, words)) or not (
        LOWER_IS_BETTER.fullmatch(last) or HIGHER_IS_BETTER.fullmatch(last)
    ):
        raise UserError(f"Is a greater {name} better? Say so with --greater_is_better true or false.")
    return not LOWER_IS_BETTER.fullmatch(last)
