"""Modules that transformers spells out in several operations, where torch has one kernel."""

from torch import nn


def fuse_activations(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, nn.GELU(approximate="tanh"))
