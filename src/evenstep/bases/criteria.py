"""torch's loss modules as a sum for each example, and the count that their own mean would divide by."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.lib.errors import UserError

OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss, nn.KLDivLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
OVER_LAST_AXIS = (nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss)


def is_matched(criterion: Any) -> bool:
    """Whether we know how it averages. A subclass with its own `forward` may do so in any way."""
    forward = getattr(type(criterion), "forward", None)
    is_known = any(forward is kind.forward for kind in (*OF_CLASSES, *ELEMENTWISE, *OVER_LAST_AXIS))
    return is_known and criterion.reduction in ("mean", "batchmean")


class Summed:
    def __init__(self, criterion: Any) -> None:
        self.name = getattr(criterion, "__name__", type(criterion).__name__)
        if not is_matched(criterion):
            reduction = getattr(criterion, "reduction", "mean")
            setting = f"(reduction={reduction!r})" if reduction != "mean" else ""
            raise UserError(
                f"The criterion {self.name}{setting} can't be "
                "split exactly between devices. Use a loss module of torch.nn that takes an output and a "
                "target, with its usual mean. Or define `loss(self, output, batch)` to return one loss for "
                'each example, from the output and batch["targets"].'
            )
        self.on_host, self.terms = copy.deepcopy(criterion).cpu(), copy.deepcopy(criterion)
        self.terms.reduction = "none"
        self.of_classes = isinstance(criterion, OF_CLASSES)

    def cast(self, targets: Tensor) -> Tensor:
        """What a script does with `.long()` or `.float()` in its loop."""
        are_shares = targets.is_floating_point() and targets.ndim > 1
        is_soft = are_shares and isinstance(self.terms, nn.CrossEntropyLoss)
        has_numbers = (self.of_classes and not is_soft) or isinstance(self.terms, nn.MultiLabelMarginLoss)
        return targets.long() if has_numbers else targets.float()

    def counts(self, targets: Tensor) -> list[float]:
        """For each example of a batch."""
        criterion, shape = self.on_host, targets.shape[1:]
        if criterion.reduction == "batchmean" or isinstance(criterion, nn.MultiMarginLoss):
            shape = shape[:0]
        elif isinstance(criterion, OVER_LAST_AXIS):
            shape = shape[:-1]
        elif self.of_classes and targets.is_floating_point():  # a probability for each class
            shape = shape[1:]
        elif self.of_classes:
            terms = counted = targets != criterion.ignore_index
            if criterion.weight is not None:
                terms = criterion.weight[targets * counted] * counted
            return terms.reshape(len(targets), shape.numel()).sum(dim=1).tolist()
        return [shape.numel()] * len(targets)

    def count(self, target: Tensor) -> float:
        return self.counts(target[None])[0]

    def counts_items(self, target: Tensor) -> bool:
        """Whether an item with such a target counts once, so that the mean is one over the items."""
        has_class_weights = self.of_classes and self.on_host.weight is not None
        return not has_class_weights and (target.numel() == 1 or self.count(target) == 1)

    def __call__(self, output: Any, targets: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            raise UserError(
                f"The model returns a {type(output).__name__}, and {self.name} takes a tensor. Define "
                "`forward(self, model, batch)` on the task to pick it."
            )
        if isinstance(self.terms, ELEMENTWISE) and output.shape != targets.shape:
            raise UserError(
                f"The model's output has shape {tuple(output.shape)} and the targets {tuple(targets.shape)}, "
                f"which {self.name} would broadcast. Give both one shape, as with squeeze(-1)."
            )
        with torch.autocast(output.device.type, enabled=False):  # BCELoss refuses to run under it
            terms = self.terms.to(output.device)(output.float(), targets)
        return terms.reshape(len(targets), -1).sum(dim=1)
