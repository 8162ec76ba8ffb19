"""The model card."""

from pathlib import Path
from typing import Any

import yaml

from evenstep.config import Config
from evenstep.engine.reporting.sharing import short, without_folders
from evenstep.lib.errors import printable
from evenstep.lib.extensions import extensions_of
from evenstep.lib.terminal import number
from evenstep.task import Task


def model_card(
    task: Task, config: Config, metrics: dict[str, float], data: dict[str, Any], versions: dict[str, str]
) -> str:
    extensions = extensions_of(task)
    base = None if config.from_scratch else config.model or extensions.default_model
    header = {
        "library_name": extensions.default_model and ("peft" if extensions.saves_adapter else "transformers"),
        "pipeline_tag": extensions.pipeline_tag,
        "base_model": base if base and not Path(base).is_absolute() else None,
        "tags": ["evenstep"],
    }
    origin = f"Fine-tuned from {as_code(short(base))}" if base else "Trained from scratch"
    origin += f" (commit `{extensions.model_commit}`)" if base and extensions.model_commit else ""
    sources = {
        "training": config.train_data or task.sample,
        "evaluation": config.eval_data or extensions.eval_sample,
        **{f"{name} evaluation": config.eval_sets[name]["eval_data"] for name in config.other_sets},
    }
    rows = {
        role: f"{split['rows']:,} rows, " + (f"from {short(sources[role])}" if sources[role] else "held out")
        for role, split in data.items()
        if split and role in sources
    }
    if config.streaming:
        rows["training"] = f"streamed from {short(sources['training'])}"
    settings = without_folders(config.flat(lambda flag: flag.affects in ("examples", "training", "length")))
    settings |= {"max_eval_samples": config.max_eval_samples}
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
