"""A head's last layer: its rows follow their classes' names, and a regression's is scaled to its targets."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.labels import LabelMap, are_unnamed
from evenstep.lib.errors import UserError, listing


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
    rest = "; the rest are new" if None in rows else ""
    return rows, f"the model's rows for {listing(kept, 6)}, by name{rest}"


def last_layer(model: Any, outputs: int) -> tuple[str, nn.Linear]:
    name, layer = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)][-1]
    if layer.out_features != outputs or ".lora_" in name:
        raise UserError(
            "This model's head can't take other labels, since it doesn't end in a plain Linear. Keep to its "
            "labels or, if it is an adapter, merge it first with --merge_lora."
        )
    return name, layer


@torch.no_grad()
def rearrange_head(model: Any, classes: int, rows: list[int | None]) -> str:
    """Returns the layer's name. A class without a row gets a random one."""
    name, old = last_layer(model, classes)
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


@torch.no_grad()
def scale_head(model: Any, mean: list[float], std: list[float], is_trained: bool) -> str:
    """Have the last layer learn numbers of unit size, while the model gives the file's. Returns its name.

    A trained head goes on predicting what it did, unless it is for targets of quite another size.
    """
    name, layer = last_layer(model, len(mean))
    shift, scale = torch.tensor(mean), torch.tensor(std)
    if layer.bias is None:  # nothing could hold the shift in the saved model
        if (shift.abs() > 20 * scale).any():
            raise UserError(
                f"The targets lie close to {mean[0]:,.6g}, and this model's head has no bias to learn "
                "that with. Subtract it in the file, or choose an encoder such as BERT for --model."
            )
        shift, scale = torch.zeros_like(shift), shift.hypot(scale)
    if is_trained:
        weight = layer.weight / scale[:, None]
        bias = (layer.bias - shift) / scale if layer.bias is not None else shift
        fits = 0.02 < weight.norm(dim=1).min() <= weight.norm(dim=1).max() < 50 and bias.abs().max() < 10
        if fits:
            for own, scaled in zip(layer.parameters(), (weight, bias)):
                own.copy_(scaled)
        else:
            layer.reset_parameters()
    layer.register_buffer("target_shift", shift, persistent=False)
    layer.register_buffer("target_scale", scale, persistent=False)
    layer.register_forward_hook(in_file_units)
    return name


def in_file_units(layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.float() * layer.target_scale + layer.target_shift


@torch.no_grad()
def fold_scale(model: Any) -> None:
    """Move the scale into the weights, so that plain transformers predicts in the file's units."""
    for layer in (part for part in model.modules() if "target_scale" in part._buffers):
        layer.weight.data = layer.weight.float() * layer.target_scale[:, None]
        if layer.bias is not None:
            layer.bias.data = layer.bias.float() * layer.target_scale + layer.target_shift
        layer.target_scale, layer.target_shift = torch.ones_like(layer.target_scale), layer.target_shift * 0
