"""What evenstep's own base classes tell the engine, beyond the contract in task.py.

The engine reads these through `extensions_of`, and never from a task by name. So a task of your own can
use any of these names for something else.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from evenstep.lib.readers import Row
from evenstep.lib.shapes import Shape

MODEL_AUX = "model_aux"
"""The name of the loss that a model adds by itself."""
CROSS_ENTROPY = "(cross-entropy)"
"""In evaluation, a language model's. It travels with the losses, but is no part of their sum."""
PACKING, CHUNKED_HEAD, DECODING = "packing", "the chunked head", "decoding in fixed shapes"


class Conditions(NamedTuple):
    """How the model will be run, as far as its fast paths depend on that."""

    on_cpu: bool
    load_example: Callable[[], dict[str, Any]]
    """Gives an example of the run, for a probe."""
    recomputes: bool = False
    """Whether layers run again in the backward pass."""
    fixed_shapes: bool = False
    device: torch.device | None = None


@dataclass
class PackedTokens:
    """Where the tokens of packed sequences came from, so that they get the random numbers of that place."""

    rows: Tensor
    """For (sequences, width): the row of the padded batch, or -1."""
    positions: Tensor
    padded_rows: int
    attending: slice = field(default_factory=lambda: slice(0, None))
    """The tokens that attention sees just now."""
    hashed: dict = field(default_factory=dict)
    """What the engine has computed from them."""

    running: ClassVar["PackedTokens | None"] = None
    """While a model's layers run on packed sequences."""


@dataclass
class FastPaths:
    """The fast paths of one model. This class stands for none; bases/fast/ has those of text models."""

    outcomes: dict[str, str | None] = field(default_factory=dict)
    """Each one that was tried: None if it is used, and otherwise the reason."""
    run_graph: Callable[[], None] | None = None
    """A backend whose tensors are lazy sets this, and decoding calls it after each token."""

    def uses(self, name: str) -> bool:
        return self.outcomes.get(name, "not tried") is None

    @property
    def packs(self) -> bool:
        """Whether the model spends no time on padding."""
        return self.uses(PACKING)

    def complete(self, batch: Any, shape: Shape | None = None, real: int | None = None) -> Any:
        """Add what the fast paths need to a collated batch. In a fixed shape, `real` examples come first."""
        return batch

    def unread_checks(self) -> dict[str, Tensor]:
        """The checks left on the device since the last call, each under the message for its failure."""
        return {}

    def packed_size(self, batch: Any) -> int | None:
        """The positions computed for a batch, if it is packed."""
        return None


class Extensions:
    """The defaults are those of a plain Task."""

    # Data

    eval_sample: str | None = None
    """The default of --eval_data. Without either, rows are held out."""
    caches = True
    """Whether another run may reuse the task's examples."""
    flags_to_read: Collection[str] = ()
    """Data flags that only the task can act on. It is an error to set one that the task never reads."""
    class_names: Sequence[str] = ()
    """Where a row has one class. They help eval.py to tell a label from a file's other columns."""
    keeps_lines = False
    """Whether a plain text file is one document. Its rows are then all its lines, with their line breaks."""
    longest_row: int | None = None
    """In characters. A longer row is refused before `encode` runs out of memory on it."""
    seeds_its_loading = False
    """Whether `load` seeds the global generators for each example, so that the engine needn't."""
    unseeded_batch: Callable[[list[dict[str, Any]]], tuple[Any, list[float]] | None] | None = None
    """Gives what `load`, `collate` and `count_targets` would, but sooner; or None, if it can't."""
    loads_quickly = False
    """Whether `load` takes less time than a loader worker would cost."""
    numbers_its_rows = False
    """Whether a row is only an `item`, which predictions.csv then lists in place of the file's columns."""
    target_name = "target"
    """For the message about rows that have none."""
    count_targets: Callable[[dict[str, Any]], float] | None = None
    """For a task that knows an example's targets only after `load`. It replaces `Example.targets`."""

    def has_targets(self, batch: Any) -> bool:
        """False for a batch that the task's `loss` can't take."""
        return True

    def doubtful_count(self) -> str | None:
        """What an example's targets are, if the author of its loss may not expect to be divided by them."""
        return None

    def look_ahead(self, rows: list[Row]) -> None:
        """Called with the rows that `encode` gets next, for work that is quicker in bulk."""

    def classes_of(self, row: Row) -> list[Any] | None:
        """A row's classes, for --check to count, if they are not simply its `label`."""
        return None

    # A pretrained model

    is_pretrained = False
    default_model: str | None = None
    model_commit: str | None = None
    """Of a model from the Hub. A run records it, and resumes with it."""
    base_model: str | None = None
    """The folder or Hub name of the whole model, also where --model is an adapter."""
    architectures: tuple[str, ...] = ()
    """Endings of model classes' names. eval.py takes such a model for this task, unless given --task."""
    lora_task_type: str | None = None
    """peft's name for the task, or "" if it has none. Unset, --lora is refused."""
    pipeline_tag: str | None = None
    saves_adapter = False
    saves_without_changes = False
    """Whether the task's `save` is known to leave the model fit to evaluate."""
    is_quantized = False
    untrained: Sequence[str] = ()
    """The layers that `build_model` found no pretrained weights for."""
    model_aux_loss: Callable | None = None
    """For a model that adds a loss of its own: see bases/aux_loss.py."""

    def review_model(self, model: nn.Module) -> None:
        """Called with what the task's `build_model` returned."""

    def loss_for_perplexity(self, model: nn.Module, output: Any, batch: Any) -> Tensor | None:
        """A language model's summed cross-entropy for each example, whatever loss it trains on."""
        return None

    def speed_up(self, model: nn.Module, conditions: Conditions) -> FastPaths:
        """Choose the fast paths. The model is in eval mode, on the CPU."""
        return FastPaths()


def extensions_of(task: Any) -> Extensions:
    return task._extensions() if hasattr(task, "_extensions") else Extensions()


def overrides(task: Any, method: str) -> bool:
    """Whether the task's class, or one of its bases, replaces this method of Task."""
    return sum(method in vars(kind) for kind in type(task).__mro__) > 1
