"""--metric_for_best_model: whether there is such a score, and which way is better."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from evenstep.config import Config
from evenstep.errors import UserError
from evenstep.metrics.inputs import INPUTS_OF
from evenstep.stored_runs import newest_progress
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

ONE_SCORE = INPUTS_OF.keys() - {"rouge", "seqeval"}
LOWER_IS_BETTER = re.compile(
    r".*loss|perplexity|ppl|nll|.*entropy|bp[bc]|n?r?msl?e|m(ed)?ae|[sw]?mape|mase|err(ors?)?|[wct]er"
    r"|distance|deviance|divergence|kl|brier|ece|fid"
)
HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?|f1|precision|recall|.*bleu|chrf|rouge.*|pearsonr?|spearmanr?|.*auc|correlation"
)


def check_best_metric(task: Task, evaluate: Callable[[], dict[str, float]]) -> None:
    """Before training. Only an evaluation shows the names of the scores of rouge, or of a task's own."""
    config, name = task.config, metric_name(task.config)
    has_chosen = config.resume and newest_progress(Path(str(config.output_dir))).get("best_step")
    if has_chosen or not config.keeps_best:
        return
    is_known = name == "loss" or name in ONE_SCORE & {*task.metrics, *(config.metrics or ())}
    if not is_known and name not in (metrics := evaluate()):
        raise UserError(f"--metric_for_best_model must be one of {', '.join(metrics)}, not {name}.")
    if config.greater_is_better is None and prefers_greater(config) and not is_called(name, HIGHER_IS_BETTER):
        logger.warning(f"A greater {name} is taken to be better. If not, give --greater_is_better false.")


def metric_name(config: Config) -> str:
    return config.metric_for_best_model.removeprefix("eval_")


def prefers_greater(config: Config) -> bool:
    if config.greater_is_better is None:
        return not is_called(metric_name(config), LOWER_IS_BETTER)
    return config.greater_is_better


def is_called(name: str, words: re.Pattern) -> bool:
    return any(map(words.fullmatch, re.split(r"[\W_]+", name.lower())))
