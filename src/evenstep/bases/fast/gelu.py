"""Two of transformers' GELUs, replaced by the same functions at a lower cost.

GPT-2's is written out in eight operations, which keep four tensors for the backward pass. torch's is one.

On a CPU torch hands BERT's to oneDNN, which compiles a kernel for each new shape and keeps it. Those lie
scattered over the heap and stop freed blocks from joining, so memory grows with every shape.
"""

from torch import Tensor, nn


class AnyShapeGELU(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        """A transposed view goes to torch's own kernel."""
        return nn.functional.gelu(values.transpose(0, -1)).transpose(0, -1)


def replace_gelus(model: nn.Module, on_cpu: bool) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif type(child).__name__ == "GELUActivation" and on_cpu:
                setattr(parent, name, AnyShapeGELU())
