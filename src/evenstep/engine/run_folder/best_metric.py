"""--metric_for_best_model: whether there is such a score, and which way is better."""

import re
from collections.abc import Callable
from pathlib import Path

from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.metrics.inputs import INPUTS_OF
from evenstep.lib.stored_runs import newest_progress
from evenstep.task import Task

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
