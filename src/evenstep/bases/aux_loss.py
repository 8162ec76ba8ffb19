"""What a language model adds to its cross-entropy when it is given labels, such as a router's balance loss.

Each model weights and names that in its own way. So it is taken as the model's own loss, less the
cross-entropy. It is one number for a micro-batch, and counts once for each target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.fast.probing import probe_inputs
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import MODEL_AUX
from evenstep.lib.model_files import only_errors_logged
from evenstep.lib.probing import computing_in_float32, left_as_found, raised
from evenstep.lib.tensors import IGNORED
from evenstep.task import Batch


@dataclass(frozen=True)
class AuxLoss:
    causal: bool

    @contextmanager
    def __call__(self, model: nn.Module, batch: Batch) -> Iterator[dict[str, Tensor]]:
        """Around the task's `forward`. What it yields then holds the loss of each example."""
        labels, losses = batch["labels"], {}

        def give_labels(model: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            return args, kwargs | {"labels": self.unshifted(labels)}

        def take_loss(model: nn.Module, args: tuple, output: Any) -> None:
            losses[MODEL_AUX] = beyond_cross_entropy(output, labels) * (labels != IGNORED).sum(dim=1)

        with (
            model.register_forward_pre_hook(give_labels, with_kwargs=True),
            model.register_forward_hook(take_loss),
        ):
            yield losses

    def unshifted(self, labels: Tensor) -> Tensor:
        """A causal model shifts its labels by itself."""
        return functional.pad(labels[:, :-1], (1, 0), value=IGNORED) if self.causal else labels.clone()

    def is_in(self, model: nn.Module) -> bool:
        def gap(ids: Tensor, labels: Tensor) -> tuple[float, float]:
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.causal else labels
            output = model(input_ids=ids, labels=self.unshifted(labels))
            return beyond_cross_entropy(output, labels).item(), 2e-6 * output.loss.item()

        try:
            with left_as_found(model), computing_in_float32(model.eval()), only_errors_logged():
                ids = probe_inputs(model)[0]["input_ids"][:1]
                found, rounding = gap(ids, ids)
                if abs(found) <= rounding:
                    return False
                # A gap that changes with the labels only means that the model, like BART, doesn't shift them.
                return not self.causal or abs(found - gap(ids, ids.flip(1))[0]) <= 2 * rounding
        except Exception as error:  # whatever a model raises, its logits can still be trained on
            if getattr(getattr(model, "config", None), "output_router_logits", False):
                raise UserError(
                    f"The model's config asks for its router's loss, which raised {raised(error)}. To train "
                    "without it, set output_router_logits to false in its config.json."
                ) from error
            return False


def beyond_cross_entropy(output: Any, labels: Tensor) -> Tensor:
    return output.loss - functional.cross_entropy(output.logits.float().flatten(0, 1), labels.flatten())
