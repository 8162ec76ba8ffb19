"""The model card."""

from pathlib import Path
from typing import Any

import yaml

from evenstep.errors import printable
from evenstep.reporting.sharing import short, without_folders
from evenstep.reporting.terminal import number
from evenstep.tasks.base import Task


def model_card(task: Task, metrics: dict[str, float], data: dict[str, Any], versions: dict[str, str]) -> str:
    config = task.config
    base = None if config.from_scratch else config.model or task.default_model
    is_adapter = getattr(task, "saves_adapter", False)
    header = {
        "library_name": task.default_model and ("peft" if is_adapter else "transformers"),
        "pipeline_tag": getattr(task, "pipeline_tag", None),
        "base_model": base if base and not Path(base).is_absolute() else None,
        "tags": ["evenstep"],
    }
    origin = f"Fine-tuned from {as_code(short(base))}" if base else "Trained from scratch"
    origin += f" (commit `{task.model_commit}`)" if base and task.model_commit else ""
    sources = {
        "training": config.train_data or task.sample,
        "evaluation": config.eval_data or task.eval_sample,
    }
    rows = {
        role: f"{split['rows']:,} rows, " + (f"from {short(sources[role])}" if sources[role] else "held out")
        for role, split in data.items()
        if split
    }
    if config.streaming:
        rows["training"] = f"streamed from {short(sources['training'])}"
    settings = without_folders(config.flat(lambda flag: flag.affects in ("examples", "training", "length")))
    settings |= {"task": None, "model": None, "mixed_precision": config.mixed_precision}  # two are above
    if config.max_steps > 0:
        del settings["num_train_epochs"]
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---",
        f"# A model for {as_code(short(config.task))}",
        f"{origin} with evenstep.",
        how_to_load(task.loading_code()),
        table("Data", rows),
        table("Results", {name: number(value) for name, value in metrics.items()}),
        table("Settings", {name: value for name, value in settings.items() if value not in (None, "", -1)}),
        table("Versions", versions),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def how_to_load(lines: list[str]) -> str:
    code = "\n".join(['folder = "."  # where this file lies', "", *lines])
    return f"## Loading\n\n```python\n{code}\n```" if lines else ""


def table(title: str, values: dict[str, Any]) -> str:
    lines = [f"| {name} | {as_code(value)} |" for name, value in values.items()]
    return "\n".join([f"## {title}", "", "| Name | Value |", "|---|---|", *lines]) if lines else ""


def as_code(value: Any) -> str:
    """So that it stays text, whatever it holds."""
    text = printable(" ".join(str(value).split())).replace("|", "\\|").replace("`", "'")
    return f"`{text}`"
