"""A trained head under other labels. Each row of its last layer follows its class's name."""

import copy
from typing import Any

import torch
from torch import nn

from evenstep.errors import UserError, listing
from evenstep.tasks.shared.labels import LabelMap, are_unnamed


def has_head(config: Any) -> bool:
    return any(name.endswith("Classification") for name in config.architectures or ())


def label_names(config: Any) -> list[str]:
    names = config.id2label or {number: f"LABEL_{number}" for number in range(config.num_labels)}
    return [str(name) for _, name in sorted(names.items())]


def rows_to_keep(old: list[str], new: list[str], were_given: bool) -> tuple[list[int | None], str]:
    """For each new class, its row in the trained head if it has one; and the same in words."""
    rows = list(map(LabelMap(old).by_name, new))
    is_renamed = are_unnamed(old) or len(old) == 1 or (were_given and set(rows) == {None})
    if is_renamed and len(old) == len(new):
        return list(range(len(new))), f"the model's, with {listing(old, 6)} renamed in this order"
    if not (kept := [name for name, row in zip(new, rows) if row is not None]):
        return rows, f"a new one, since the model's is for {listing(old, 3)}"
    return rows, f"the model's rows for {listing(kept, 6)}, by name" + "; the rest are new" * (None in rows)


@torch.no_grad()
def rearrange_head(model: Any, classes: int, rows: list[int | None]) -> str:
    """Returns the layer's name. A class without a row gets a random one."""
    name, old = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)][-1]
    if old.out_features != classes or ".lora_" in name:
        raise UserError(
            "This model's head can't take other labels, since it doesn't end in a plain Linear. Keep to its "
            "labels or, if it is an adapter, merge it first with --merge_lora."
        )
    new = nn.Linear(old.in_features, len(rows), bias=old.bias is not None)
    model._init_weights(new)
    for target, source in zip(new.parameters(), old.parameters()):
        for number, row in enumerate(rows):
            target[number] = target[number] if row is None else source[row]
    # peft keeps a frozen copy of the head beside the trained one.
    model.set_submodule(
        name.replace(".modules_to_save.default", ".original_module"), copy.deepcopy(new).requires_grad_(False)
    )
    model.set_submodule(name, new)
    model.num_labels = len(rows)
    return name
