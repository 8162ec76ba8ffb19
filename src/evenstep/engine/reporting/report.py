"""report.html: one page about a run or an evaluation, with no scripts and nothing to fetch."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import jinja2

from evenstep.engine.reporting import report_tables
from evenstep.engine.reporting.charts import draw_charts

ROWS_SHOWN = 10
CLASSES_SHOWN = 12
MOST_CHARACTERS = 400


def write_report(
    path: Path,
    *,
    title: str,
    metrics: dict[str, float],
    log: list[dict],
    config: dict,
    versions: dict[str, str],
    kind: Literal["classes", "text", "perplexity", "other"] = "other",
    scored: list[dict] | None = None,
    describe: Callable[[int], str] = str,
    status: str = "",
) -> None:
    """`scored` and `log` are the lines of predictions.jsonl and log.jsonl.

    `describe` gives the input of the row with that index, and is called only for the rows on the page.
    """
    scored = scored or []
    scores = report_tables.class_scores(scored) if kind == "classes" else []
    worst = report_tables.worst_rows(scored, ROWS_SHOWN)
    generated = kind == "text" and any(row.get("prediction") is not None for row in scored)
    page = load_template().render(
        title=title,
        status=status,
        kind=kind,
        rows=len(scored),
        metrics=metrics,
        charts=draw_charts(log),
        scores=scores,
        confusions=report_tables.commonest_confusions(scored, CLASSES_SHOWN) if scores else [],
        predicted=report_tables.predicted_classes(scored) if kind == "classes" and not scores else [],
        classes_shown=CLASSES_SHOWN,
        samples=report_tables.spread_rows(scored, ROWS_SHOWN) if generated or not worst else [],
        worst=worst,
        describe=cache(describe),
        config=config,
        versions=versions,
    )
    # A JSON file can hold half of a surrogate pair, which UTF-8 cannot.
    path.write_text(page, encoding="utf-8", errors="replace")


@cache
def load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=format_number, cell=lambda value: shorten(format_value(value)))
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))


def format_number(value: float) -> str:
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(f"[{format_value(v)}]" if isinstance(v, list) else format_value(v) for v in value)
    if isinstance(value, float):
        return format_number(value)
    return "" if value is None else str(value)


def shorten(text: str) -> str:
    """Keeps the end as well as the start, since that is where a chat has its question."""
    if len(text) <= MOST_CHARACTERS:
        return text
    start, end = text[: MOST_CHARACTERS * 3 // 4], text[-MOST_CHARACTERS // 4 :]
    # Drop the half words on both sides.
    start, end = re.sub(r"\s+\S{0,20}$", "", start), re.sub(r"^\S{0,20}\s+", "", end)
    return f"{start} […] {end}"
