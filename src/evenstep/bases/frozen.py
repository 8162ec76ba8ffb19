"""Companions for a task around a transformers model: a teacher, or the model that the run began from.

`config.companion` records what they were loaded from, so that a resume and eval.py load the same.
"""

from typing import Any

from torch import nn

from evenstep.bases.lora import load_adapter, refuse_changed_base
from evenstep.lib.errors import UserError, listing
from evenstep.lib.model_files import ModelFiles
from evenstep.lib.storage import model_checksums, model_source


def companion_files(task: Any, name: str) -> ModelFiles:
    return ModelFiles(task.config, name, task.config.companion.get("commits", {}).get(name), is_main=False)


def load_frozen(task: Any, name: str) -> Any:
    record, files = task.config.companion, companion_files(task, name)
    in_4bit = record.setdefault("in_4bit", task.config.load_in_4bit)
    record["commits"] = record.get("commits", {}) | files.pinned(name)
    model, untrained = task.from_files(files, files.load_config(), "auto", in_4bit)
    if files.is_adapter:
        return load_adapter(model, files.source, is_trainable=False)
    if untrained:
        raise UserError(f"{name} has no weights for {listing(untrained, 3)}. Choose one that is trained.")
    return model


def starting_model(task: Any, model: nn.Module) -> nn.Module:
    config, record, is_adapted = task.config, task.config.companion, hasattr(model, "peft_config")
    if config.from_scratch:
        raise UserError("This task compares with the model that it begins from. Leave out --from_scratch.")
    if config.trains or "start" not in record:
        record["start"], record["in_4bit"] = config.model or task.default_model, config.load_in_4bit
        record["commits"] = record.get("commits", {}) | task.files.pinned(record["start"])
        if is_adapted and not task.files.is_adapter:  # the adapters are new, so it begins from their base
            record["base"] = model_checksums(task.source, weights=True)
    if "base" in record and is_adapted:
        return WithoutAdapters(model)
    if "base" in record:  # they have been merged since
        refuse_changed_base(model_source(config.path_of(record["start"])), record["base"], task.source)
    return task.load_frozen(record["start"])


class WithoutAdapters(nn.Module):
    """A model as it was before its adapters, in evaluation mode. It takes no memory of its own."""

    def __init__(self, adapted: nn.Module) -> None:
        super().__init__()
        vars(self)["adapted"] = adapted  # not as a submodule, which would be frozen with this one

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.adapted
        modes = {part: part.training for part in model.modules()}
        try:
            with model.eval().disable_adapter():
                return model(*args, **kwargs)
        finally:
            for part, mode in modes.items():
                part.training = mode
