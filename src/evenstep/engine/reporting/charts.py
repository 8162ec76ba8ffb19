"""The curves in log.jsonl, drawn as inline SVG."""

import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

TRAINING_COLOUR = "#3b6ea5"
EVALUATION_COLOUR = "#c8702a"
MOST_POINTS = 200
TITLES = {"learning_rate": "Learning rate", "grad_norm": "Gradient norm"}
BOOKKEEPING = {"step", "epoch", "examples", "targets", "tokens", "padded_tokens", "seconds", "skipped"}
BOOKKEEPING |= {"truncated", "seen_in_training"}
COUNTS = ("_examples", "_targets", "_truncated", "_seen_in_training")  # of a further evaluation set
STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.edgecolor": "#c9ced6",
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e9ebef",
    "xtick.color": "#c9ced6",
    "xtick.labelcolor": "#626b78",
    "ytick.labelcolor": "#626b78",
    "ytick.left": False,
}


@dataclass
class Curve:
    name: str
    colour: str
    points: dict[int, float]


@dataclass
class Chart:
    """The page writes the title and the legend, so that matplotlib never reads a user's `$x$` as maths."""

    title: str
    curves: list[Curve]
    svg: str


def draw_charts(log: list[dict]) -> list[Chart]:
    keys = dict.fromkeys(key for entry in log for key in entry)
    means = ({"step": entry["step"], "loss": entry.get("mean_loss", entry.get("loss"))} for entry in log)
    charts = {"Loss": [read_curve(means, "loss"), read_curve(log, "eval_loss")]}
    for key in keys:
        name = key.removeprefix("eval_")
        if name in ("loss", "mean_loss") or name in BOOKKEEPING or (name != key and name.endswith(COUNTS)):
            continue
        curve = read_curve(log, key)
        if name == key:
            charts[TITLES.get(key, f"Training {key}")] = [curve]
        elif len(curve.points) > 1:  # One evaluation says no more than the metrics above the charts.
            charts[f"Evaluation {name}"] = [curve]

    filled = {title: [curve for curve in curves if curve.points] for title, curves in charts.items()}
    return [Chart(title, curves, draw(curves, salt=title)) for title, curves in filled.items() if curves]


def read_curve(log: Iterable[dict], key: str) -> Curve:
    numbers = {entry["step"]: entry[key] for entry in log if isinstance(entry.get(key), int | float)}
    points = {step: value for step, value in numbers.items() if math.isfinite(value)}
    if key.startswith("eval_"):
        return Curve("evaluation", EVALUATION_COLOUR, points)
    return Curve("training", TRAINING_COLOUR, points)


def draw(curves: list[Curve], salt: str) -> str:
    """One chart. `salt` keeps its element ids apart from those of the other charts on the page."""
    # Imported here because it takes a second, and eval.py has no curves.
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", STYLE, {"svg.hashsalt": ascii(salt)}]):
        figure = Figure(figsize=(4.4, 2.4), layout="constrained")
        axes = figure.subplots()
        for curve in curves:
            steps, means, lows, highs = thin(curve.points)
            marker = "o" if len(steps) <= 20 else ""
            axes.plot(steps, means, color=curve.colour, linewidth=1.4, marker=marker, markersize=3.5)
            if len(steps) < len(curve.points):
                axes.fill_between(steps, lows, highs, color=curve.colour, alpha=0.15, linewidth=0)
        axes.set_xlim(0, 1.03 * max(1, *(max(curve.points) for curve in curves)))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:g}")
        file = io.StringIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = file.getvalue()
    # Every chart names its groups alike, and an id may appear only once on a page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def thin(points: dict[int, float]) -> np.ndarray:
    """The step, mean, lowest and highest of up to MOST_POINTS spans, so that a spike still shows."""
    spans = np.array_split(np.array(sorted(points.items())), min(len(points), MOST_POINTS))
    return np.array([(*span.mean(axis=0), span[:, 1].min(), span[:, 1].max()) for span in spans]).T
