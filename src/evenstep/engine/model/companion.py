"""A task's frozen companion, such as a teacher: building it, and holding it to the weights that it had."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.config import Config
from evenstep.engine.model.module import TaskModule
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import overrides
from evenstep.lib.layers import frozen_type, hold_frozen_in
from evenstep.lib.own_runs import private_part
from evenstep.lib.storage import digest
from evenstep.lib.stored_runs import read_summary, run_around

VALUES_COMPARED = 4096  # of each tensor


def stored_companion(config: Config, notes: dict[str, Any]) -> dict[str, Any]:
    """`Config.companion` of the run that is resumed or scored. `notes` are those of --model."""
    if config.trains or "companion" not in notes:
        return dict(config.resumed.get("companion", {}))
    records = read_summary(run_around(config.model)), private_part(notes), notes  # notes have no local paths
    record = dict(next(one["companion"] for one in records if "companion" in one))
    names_another = config.given & config.flat(lambda flag: flag.is_model).keys() - {"model"}
    if names_another or Path(config.task).name != notes["flags"].get("task"):
        record.pop("digest", None)
    return record


def add_companion(module: TaskModule, config: Config, left_on_task: Sequence[nn.Module]) -> None:
    """`left_on_task` are the modules that `build_model` has kept for itself. They aren't saved either."""
    companion, own = None, set(module.model.parameters())
    if overrides(module.task, "build_companion"):
        torch.manual_seed(config.seed + 1)  # for one with random weights
        companion = module.task.build_companion(module.model)
    if companion is not None and not own.isdisjoint(companion.parameters()):
        raise UserError("The companion shares weights with the model. Return a model of its own, or a copy.")
    parts = (part for part in (companion, *left_on_task) if part is not None)
    if not config.is_sent_weights:  # the main process's are the ones that count
        refuse_other_weights([w for part in parts for w in part.parameters() if w not in own], config)
    if companion is not None:
        module.companion = companion.eval().requires_grad_(False)
        hold_frozen_in(frozen_type(config.precision), companion, is_sent=config.is_sent_weights)


def refuse_other_weights(weights: list[nn.Parameter], config: Config) -> None:
    flat = (weight.detach().flatten() for weight in weights)
    now = digest([one[:: 1 + len(one) // VALUES_COMPARED].cpu().float().numpy() for one in flat])
    if weights and config.companion.setdefault("digest", now) != now:
        raise UserError(
            "The frozen model beside the trained one doesn't have the weights that the run trained against. "
            "If its files have changed, put the originals back. If it is a copy of the model, which is "
            "trained by now, have the task's `build_companion` return self.starting_model(model)."
        )
