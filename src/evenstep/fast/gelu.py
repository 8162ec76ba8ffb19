"""A GELU for batches whose shapes hardly ever repeat.

On a CPU torch hands a contiguous tensor to oneDNN, which compiles a kernel for each new shape and keeps it.
Those lie scattered over the heap and stop freed blocks from joining, so memory grows with every shape.
"""

from torch import Tensor, nn


class AnyShapeGELU(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        """A transposed view goes to torch's own kernel."""
        return nn.functional.gelu(values.transpose(0, -1)).transpose(0, -1)


def use_any_shape_gelu(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "GELUActivation":
                setattr(parent, name, AnyShapeGELU())
