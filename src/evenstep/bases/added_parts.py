"""Modules that a task's own `build_model` puts on a transformers model. transformers won't load them."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from evenstep.lib.errors import UserError


def mark_as_loaded(model: nn.Module) -> None:
    for part in model.modules():
        vars(part)["_loaded_as"] = id(part)  # which a copy then doesn't match


def added_parts(model: nn.Module) -> dict[str, nn.Module]:
    """Empty for a model that the task has built all by itself."""
    added = {name: part for name, part in model.named_modules() if vars(part).get("_loaded_as") != id(part)}
    return added if len(added) < len(list(model.modules())) else {}


def refuse_unfit_parts(model: nn.Module, *, are_saved: bool) -> None:
    for name, part in added_parts(model).items():
        is_trained = any(weight.requires_grad for weight in part.parameters())
        if isinstance(part, PreTrainedModel) and not is_trained:
            raise UserError(
                f"`{name}` is a second, frozen model inside the trained one. There its dropout would be on, "
                "and it would be saved. Return it from the task's `build_companion`, and use it as "
                'batch["companion"].'
            )
        if is_trained and not are_saved:
            raise UserError(
                f"With --lora only the adapters are saved, so what `{name or 'the model'}` learns would be "
                "lost. Leave out --lora, or define `save` and `restore` on the task."
            )


@torch.no_grad()
def load_parts(model: nn.Module, folder: Path) -> None:
    """Their weights and buffers, as far as the saved model has them."""
    tensors = {
        name: tensor
        for prefix, part in added_parts(model).items()
        for name, tensor in (*part.named_parameters(prefix, False), *part.named_buffers(prefix, False))
    }
    for file in folder.glob("model*.safetensors") if tensors else ():
        with safe_open(file, "pt") as stored:
            for name in tensors.keys() & stored.keys():
                if (saved := stored.get_tensor(name)).shape == tensors[name].shape:
                    tensors[name].copy_(saved)
