"""The contract between a task and the loops. A task knows nothing of processes or devices.

A task must supply `build_model`, `encode` and `loss`, and say how to read its rows (`layouts` or
`read`). Everything else has a default. The methods stand in the order in which a run calls them.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenstep.config import Config
from evenstep.errors import UserError
from evenstep.ladder import Shape
from evenstep.metrics import load_metric
from evenstep.readers import Layout, Row, Source, read_rows
from evenstep.storage import refuse_damaged_model

Data = dict[str, Any]
"""What the model needs of one example."""

Batch = dict[str, Any]
Prediction = dict[str, Any]
"""One line of predictions.jsonl."""

IGNORED = -100
"""The label of a position that isn't a target."""

MODEL_AUX = "model_aux"
"""The name of the loss that a model adds by itself."""

metric: Callable[[str], Callable[[list, list], dict[str, float]]] = cache(load_metric)


@dataclass
class Example:
    data: dict[str, Any]
    """What `collate` receives."""

    length: int = 1
    """Its tokens, or whatever else its cost grows with."""

    targets: int = 1
    """How many terms its loss is the sum of."""

    truncated: bool = False
    warnings: dict[str, str] | None = None
    """What it loses, as in "have a target with unknown tokens", each with a detail. The rows are counted."""


class Conditions(NamedTuple):
    """How the model will be run, as far as its fast paths depend on that."""

    on_cpu: bool
    recomputes: bool = False
    """Whether layers run again in the backward pass."""

    fixed_shapes: bool = False
    device: torch.device | None = None


@dataclass
class Dependence:
    """The ways in which a result depends on the cut, as dependence.py finds them when a run starts."""

    dropout: bool = False
    batch_norm: bool = False
    noise: bool = False
    """Whether training draws random numbers without dropout."""

    coupling: bool = False
    """Whether an example's loss depends on the other examples of its micro-batch."""

    padding: bool = False
    """Whether it depends on their lengths."""

    other: str | None = None
    """What no fixed cut can mend."""


class Task(ABC):
    Options: Any = None
    """A dataclass whose fields become flags. Their values are in `self.options`."""

    layouts: Sequence[Layout] = ()
    """The columns to read from a file; the first layout that fits is used."""

    sample: str | None = None
    """What --train_data is when it isn't given."""

    eval_sample: str | None = None
    """What --eval_data is when it isn't given. Without either, rows are held out."""

    rows_version = 1
    """Raise it when `read` comes to give other rows for the same data, so that earlier runs still resume."""

    caches = True
    """Whether another run may reuse its examples."""

    default_model: str | None = None
    metrics: Sequence[str] = ()
    class_names: Sequence[str] = ()
    """Where a row has one class. They help eval.py to tell a label from a file's other columns."""

    padding: dict[str, float] = {}
    """For the default `collate`: the keys whose values vary in length, and what each is padded with."""

    max_length: int | None = None
    """The most that an example's length can be, if there is a limit."""

    longest_row: int | None = None
    """In characters. A longer row is refused before `encode` runs out of memory on it."""

    target_name = "target"
    """For the message about rows that have none."""

    keeps_lines = False
    """Whether a plain text file is one document. Its rows are then all its lines, with their line breaks."""

    generates = False
    """Whether `predict` calls the model in a loop, as in decoding."""

    packs = False
    """Whether `forward` spends no time on padding."""

    report_kind: Literal["classes", "text", "perplexity", "other"] = "other"
    always_fits = False
    """Whether training calls `fit` even when it starts from a saved model, which has a `state`."""

    model_commit: str | None = None
    """Of a model from the Hub. A run records it, and resumes with it."""

    frozen_type = torch.float32
    """What `build_model` may hold frozen matrices in: 16 bits under mixed precision."""

    model_aux_loss: Callable | None = None
    """Set for a model that adds a loss of its own: see shared/aux_loss.py."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = self.Options(**config.options) if self.Options else None
        self.state: dict[str, Any] = {}
        """What `survey` and `fit` returned."""
        self.surveyed: dict[str, Any] = {}
        self.untrained: list[str] = []
        """The layers that `build_model` found no pretrained weights for."""
        self.fast_paths: dict[str, str | None] = {}
        """Those that were tried, each with the reason why it isn't used, or None."""
        self.decided: dict[str, str] = {}
        """What it worked out by itself, by topic. The start of a run and --check show it."""
        self.dependence = Dependence()

    # From files to batches

    def read(self, source: Source) -> Iterable[Row]:
        if not self.layouts:
            raise UserError(f"{type(self).__name__} must set `layouts` or define `read`.")
        return read_rows(source, self.layouts)

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Turn the rows as read into the rows to train on and to score."""
        return rows

    def input_of(self, row: Row) -> Any:
        """Rows with the same input are held out together. None if a row doesn't hold its input."""
        return {key: row[key] for key in row if key not in self._no_inputs} or None

    @cached_property
    def _no_inputs(self) -> set[str]:
        labels = (column.key for layout in self.layouts for column in layout if column.is_label)
        return {"label", "_file", "_line", *labels}

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        """As `fit`, but before rows are held out, and for every new run: for the names of the classes."""
        return {}

    def fit(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Learn what must come from the training rows, such as a vocabulary, as plain JSON values.

        It runs on one process. The result is `self.state` everywhere, and is saved with the model.
        """
        return dict(self.surveyed)

    @abstractmethod
    def encode(self, row: Row) -> Example | list[Example]:
        """A long row may give several examples. A row without a label gives examples with no targets."""

    def encode_many(self, rows: list[Row]) -> list[Example | list[Example]]:
        return [self.encode(row) for row in rows]

    def cache_key(self) -> str:
        """Whatever `encode` depends on besides the row, the flags, `state` and the task's source code."""
        return ""

    def review_split(self, rows: Sequence[Row], examples: Sequence[Data]) -> None:
        """A look at each encoded split, before the model is built."""
        return

    def load(self, data: Data, rng: np.random.Generator | None) -> Data:
        """Work that is done anew for each use, in a loader worker: decoding and augmenting.

        `rng` depends only on the seed, the epoch and the example. It is None in evaluation.
        """
        return data

    def count_targets(self, loaded: Data) -> float:
        """For a task that knows an example's targets only after `load`. It replaces `Example.targets`."""
        raise NotImplementedError

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        """Stack examples, padded to `length`, or to the longest of them if that is None."""
        return {
            key: pad([example[key] for example in examples], self.padding[key], length)
            if key in self.padding
            else torch.stack([torch.as_tensor(example[key]) for example in examples])
            for key in examples[0]
        }

    # The model

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A float32 model on the CPU."""

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Define it to replace `make_optimizer` of train.py."""
        raise NotImplementedError

    def build_scheduler(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        """Define it to replace `make_scheduler` of train.py. It is stepped once a step."""
        raise NotImplementedError

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        """Choose fast paths. Called once, with the model in eval mode on the CPU."""
        return

    def fit_fast_paths(self, batch: Batch, shape: Shape, real: int) -> Batch:
        """Where shapes are fixed, add what the fast paths need to a batch whose first examples are real.

        Without it, `speed_up` isn't called there.
        """
        return batch

    def packed_size(self, batch: Batch) -> int | None:
        """The positions computed for a batch, if a fast path has packed it."""
        return None

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch["inputs"])

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Each example's loss, *summed* over its targets: shape (examples,).

        Named losses are added up. Return the same names for every batch, since the processes gather each.
        """

    # Evaluation

    def predict(self, model: nn.Module, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        """A tensor with one entry for each example, or several by name, of which `decode` gets a dict."""
        return output

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        """Merge what was predicted for each of a row's examples into its `prediction` and `label`."""
        merged = predicted[0] if len(predicted) == 1 else predicted
        line = merged if isinstance(merged, dict) else {"prediction": merged}
        return line | ({"label": row["label"]} if "label" in row else {})

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """The metrics, from all labelled rows and their mean loss."""
        lines = [line for line in lines if "label" in line]
        predictions = [self.metric_value(line["prediction"]) for line in lines]
        references = [self.metric_value(line["label"]) for line in lines]
        results: dict[str, float] = {}
        for name in dict.fromkeys([*self.metrics, *(self.config.metrics or ())] if lines else ()):
            results |= metric(name)(predictions, references)
        return results

    def metric_value(self, value: Any) -> Any:
        """A prediction or a label in the form that the metrics take."""
        return value

    def describe(self, row: Row) -> str:
        """A row's input, for the report."""
        inputs = [value for key, value in row.items() if key not in ("label", "_file", "_line")]
        return " | ".join("/".join(one.parts[-2:]) if isinstance(one, Path) else str(one) for one in inputs)

    def classes_of(self, row: Row) -> list[Any]:
        """A row's labels, if they are classes, for --check to count."""
        return [row["label"]] if self.report_kind == "classes" and "label" in row else []

    def show(self, data: Data) -> str:
        """An encoded example with its targets marked, for --check."""
        return outline(data)

    # Saving

    def state_to_save(self) -> dict[str, Any]:
        return self.state

    def save(self, model: nn.Module, folder: Path) -> None:
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))

    def loading_code(self) -> list[str]:
        """For the model card: lines of Python that load what `save` wrote into `folder`."""
        if type(self).save is not Task.save:
            return []
        return [
            "from safetensors.torch import load_file",
            "# For `load_state_dict` of the model that the task's `build_model` returns:",
            'weights = load_file(f"{folder}/model.safetensors")',
        ]

    def restore(self, model: nn.Module, folder: Path) -> None:
        """Load what `save` wrote into a newly built model."""
        try:
            safetensors.torch.load_model(model, folder / "model.safetensors")
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            refuse_damaged_model(str(folder))
            raise UserError(
                f"The weights in {folder} don't fit the task's model: {' '.join(str(error).split())[:300]} "
                "Check --model, and the task's own flags."
            ) from error


def outline(value: Any) -> str:
    """Small values as they are, and large ones by their shape."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {outline(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return f"[{', '.join(map(outline, value[:4]))}{', ...' * (len(value) > 4)}]"
    return str(value) if np.prod(np.shape(value)) <= 16 else f"shape {tuple(np.shape(value))}"


def pad(sequences: Sequence[Any], value: float, length: int | None, *, left: bool = False) -> Tensor:
    """Along each sequence's first axis. Whole numbers give int64, and anything with a float gives float32."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    has_floats = isinstance(value, float) or any(array.size and array.dtype.kind == "f" for array in arrays)
    steps, *features = max(arrays, key=len).shape
    shape = (len(arrays), max(length or 1, steps), *features)
    padded = np.full(shape, value, dtype=np.float32 if has_floats else np.int64)
    for target, array in zip(padded, arrays):
        start = len(target) - len(array) if left else 0
        target[start : start + len(array)] = array.reshape(len(array), *features)
    return torch.from_numpy(padded)


def seed_host(key: Sequence[int]) -> None:
    """For code that draws from the global generators. `set_seed` would also touch the device."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
