"""From a metric's name to a function. evaluate takes seconds to import, so it is imported late."""

import math
import re
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from numbers import Real
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.metrics.inputs import INPUTS_OF, SCORES, are_classes, are_numbers
from evenstep.lib.metrics.offline import score_offline

Metric = Callable[[Any, Any], dict[str, float]]
"""Takes predictions and references. A score that is undefined for them is left out of the result."""


_noted: list[dict[str, dict[str, float]]] = []


def score(
    names: Sequence[str], predictions: Any, references: Any, probabilities: Sequence[Any] = ()
) -> dict[str, float]:
    """All these metrics. One that ranks rows takes their `probabilities` by class, if they have those."""
    results: dict[str, float] = {}
    for name in dict.fromkeys(names) if len(references) else ():
        ranks = INPUTS_OF.get(name) is SCORES and probabilities and probabilities[0] is not None
        results |= (own := load_metric(name)(probabilities if ranks else predictions, references))
        for noted in _noted:
            noted[name] = own
    return results


@contextmanager
def noting_scores() -> Iterator[dict[str, dict[str, float]]]:
    """Yields what `score` computes meanwhile, by metric. Their keys don't tell: `glue:mrpc` gives `f1`."""
    _noted.append({})
    try:
        yield _noted[-1]
    finally:
        _noted.pop()


@cache
def load_metric(name: str) -> Metric:
    """A built-in metric, or else the evaluate module at this path or Hub name, as in `glue:mrpc`.

    Call the result on one process, with every row. Rows stay in memory, as evaluate's cache files are shared
    between jobs and can give one job the score of another.
    """
    if name in INPUTS_OF:
        return partial(compute_built_in, name)

    import evaluate

    try:
        module = evaluate.load(*re.split(r":(?=[\w.-]+$)", name), keep_in_memory=True)
    except Exception as error:  # Loading runs the module's own code, which may raise anything.
        raise UserError(
            f"Could not load the metric {name!r} ({summary(error)}). Give the path of an evaluate module, "
            f"its Hub name if you are online, or a built-in name: {', '.join(INPUTS_OF)}."
        ) from error
    return partial(compute_loaded, name, module)


def compute_built_in(name: str, predictions: list, references: list) -> dict[str, float]:
    if not len(references):
        return {}
    inputs = INPUTS_OF[name]
    if len(predictions) != len(references):
        raise UserError(f"The metric {name} got {len(predictions)} predictions for {len(references)} labels.")
    if not inputs.fit(predictions, references):
        raise wrong_inputs(name, f"it takes {inputs.description}", predictions, references)
    # The libraries warn of undefined scores and rare classes, both routine on a small evaluation set.
    with warnings.catch_warnings(action="ignore"):
        return flatten(score_offline(name, predictions, references))


def compute_loaded(name: str, module: Any, predictions: list, references: list) -> dict[str, float]:
    if not len(references):
        return {}
    if would_truncate(module, predictions, references):
        raise wrong_inputs(name, "it takes whole numbers", predictions, references)
    try:
        result = module.compute(predictions=predictions, references=references)
    except Exception as error:
        raise wrong_inputs(name, summary(error), predictions, references) from error
    return flatten(result if isinstance(result, Mapping) else {module.name: result})


def would_truncate(module: Any, predictions: list, references: list) -> bool:
    """Whether evaluate would silently cut fractions off, to fit a module that declares integers."""
    options = module.features if isinstance(module.features, list) else [module.features]
    whole = all("int" in getattr(option.get("predictions"), "dtype", "") for option in options)
    return whole and are_numbers(predictions, references) and not are_classes(predictions, references)


def flatten(result: Mapping, prefix: str = "") -> dict[str, float]:
    """The finite numbers in a result, with nested keys joined by underscores."""
    flat = {}
    for key, value in result.items():
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}_"))
        elif isinstance(value, Real) and math.isfinite(value):
            flat[f"{prefix}{key}"] = float(value)
    return flat


def wrong_inputs(name: str, cause: str, predictions: list, references: list) -> UserError:
    return UserError(
        f"The metric {name} cannot score predictions like {reprlib.repr(predictions[0])} against labels "
        f"like {reprlib.repr(references[0])}: {cause}. Choose a metric that fits this task."
    )


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}"
