"""Activation functions, by the kernel that suits them."""

from torch import Tensor, nn


class AnyShapeGELU(nn.Module):
    """GELU by torch's own CPU kernel, which a transposed view selects.

    A contiguous tensor goes to oneDNN, which compiles a kernel for each new shape and keeps it. Those lie
    scattered over the heap and stop freed blocks from joining, so memory grows with every shape.
    """

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.gelu(values.transpose(0, -1)).transpose(0, -1)


def swap_activations(model: nn.Module, *, on_cpu: bool) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":  # spelled out in eight operations
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif type(child).__name__ == "GELUActivation" and on_cpu:
                setattr(parent, name, AnyShapeGELU())
