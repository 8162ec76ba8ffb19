"""The contract: what you write to train a model of your own. A task knows nothing of processes or devices.

Define `encode`, `build_model` and `loss`, and name the columns to read in `layouts`. The rest has defaults.

Three rules make a run exact, and `train.py --check` tests them: `targets` is the number of terms in an
example's loss, padding changes nothing, and an example's loss doesn't depend on the others in its batch.

The engine sets `self.state` and no other attribute. Any name that isn't in this file is yours to use.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.metrics import score
from evenstep.lib.readers import Layout, Row, Source, read_rows
from evenstep.lib.tensors import outline, pad

Data = dict[str, Any]  # what the model needs of one example
Batch = dict[str, Any]  # the tensors of one forward pass
Prediction = dict[str, Any]  # one line of predictions.jsonl

NOT_INPUTS = ("label", "_file", "_line")  # keys of a row


@dataclass
class Example:
    data: Data
    length: int = 1  # its tokens, or whatever else its cost grows with
    targets: int = 1  # how many terms its loss is the sum of; 0 for a row without a label
    truncated: bool = False
    warnings: dict[str, str] | None = None  # {"are empty": detail} is shown as "3 of 50 rows are empty"


class Task(ABC):
    layouts: Sequence[Layout] = ()  # the sets of columns that it can read; the first that a file has is used
    Options: Any = None  # a dataclass whose fields become flags, with their values in `self.options`
    sample: str | None = None  # the default of --train_data
    padding: dict[str, float] = {}  # the keys of `data` that vary in length, and what each is padded with
    max_length: int | None = None  # the longest that an example can be, if there is a limit
    metrics: Sequence[str] = ()
    report_kind: Literal["classes", "text", "perplexity", "other"] = "other"
    generates = False  # whether `predict` calls the model in a loop, as in decoding

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = self.Options(**config.options) if self.Options else None
        self.state: dict[str, Any] = {}  # what `survey` and `fit` returned; it is saved with the model
        self.decided: dict[str, str] = {}  # lines to print when a run starts, by topic

    # 1. Required

    @abstractmethod
    def encode(self, row: Row) -> Example | list[Example]:
        """Called once for each row, and cached. A long row may give several examples."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A float32 model on the CPU."""

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Each example's loss, *summed* over its targets: shape (examples,).

        A dict of named losses is added up. Return the same names for every batch. The loop divides each by
        the targets of the global batch, unless `loss_counts` gives it a count of its own.
        """

    # 2. Evaluation: from tensors, to a line for each row, to the metrics

    def predict(self, model: nn.Module, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        """A tensor with one entry for each example, or a dict of such tensors."""
        return output

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        """The row's `prediction` and `label`. `predicted` has an entry for each of the row's examples."""
        merged = predicted[0] if len(predicted) == 1 else predicted
        line = merged if isinstance(merged, dict) else {"prediction": merged}
        labels = [row["label"]] if "label" in row else [row[key] for key in self._label_keys & row.keys()]
        return line | ({"label": labels[0]} if len(labels) == 1 else {})

    @cached_property
    def _label_keys(self) -> set[str]:
        """Without those whose values JSON may not hold."""
        columns = (column for layout in self.layouts for column in layout if column.is_label)
        return {column.key for column in columns if column.kind not in ("image", "raw")}

    @property
    def _metric_names(self) -> list[str]:
        return [*self.metrics, *(self.config.metrics or ())]

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """The metrics, from all labelled rows and their mean loss."""
        names = self._metric_names
        lines = [line for line in lines if names and "label" in line]
        predictions = [self.metric_value(line["prediction"]) for line in lines]
        references = [self.metric_value(line["label"]) for line in lines]
        return score(names, predictions, references, [line.get("probabilities") for line in lines])

    def metric_value(self, value: Any) -> Any:
        """A prediction or a label as the metrics take it, such as a class's number."""
        return value

    # 3. Optional: batches and training

    def load(self, data: Data, rng: np.random.Generator | None) -> Data:
        """Decode and augment an example each time that it is used, in a loader worker.

        `rng` depends only on the seed, the epoch and the example. It is None in evaluation.
        The global generators are seeded for each example too.
        """
        return data

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        """Stack examples, padded to `length`, or to the longest of them if that is None."""
        return {
            key: pad([example[key] for example in examples], self.padding[key], length)
            if key in self.padding
            else torch.stack([torch.as_tensor(example[key]) for example in examples])
            for key in examples[0]
        }

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """What `loss` and `predict` get as `output`."""
        return model(batch["inputs"])

    def build_companion(self, model: nn.Module) -> nn.Module | None:
        """A frozen model beside the trained one, such as a teacher. Each batch has it as batch["companion"].

        It moves with the model, stays in evaluation mode, and is neither trained nor saved. It is built
        again on a resume and in eval.py, and must then have the same weights.
        """
        return None

    def loss_counts(self, data: Data) -> dict[str, float]:
        """A loaded example's terms in each named loss that isn't a sum over its targets: {"dice": 1}."""
        return {}

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Define it to replace `make_optimizer` of train.py."""
        raise NotImplementedError

    def build_scheduler(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        """Define it to replace `make_scheduler` of train.py. It is stepped after every optimizer step."""
        raise NotImplementedError

    # 4. Optional: rows, in the order in which a run calls these

    def read(self, source: Source) -> Iterable[Row]:
        if not self.layouts:
            raise UserError(f"{type(self).__name__} must set `layouts` or define `read`.")
        return read_rows(source, self.layouts)

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Join or split rows, before any is held out."""
        return rows

    def input_of(self, row: Row) -> Any:
        """Rows with the same input are held out together. None if a row doesn't hold its input."""
        return {key: row[key] for key in row if key not in self._not_inputs} or None

    @cached_property
    def _not_inputs(self) -> set[str]:
        return {*NOT_INPUTS, *(column.key for layout in self.layouts for column in layout if column.is_label)}

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        """JSON values for `self.state`, from all rows of --train_data: the names of the classes."""
        return {}

    def fit(self, rows: Sequence[Row]) -> dict[str, Any]:
        """More for `self.state`, from the training rows alone: a vocabulary, or class weights."""
        return {}

    def cache_key(self) -> str:
        """Whatever `encode` depends on besides the row, the flags, `state` and the code: a file's content."""
        return ""

    def review_split(self, rows: Sequence[Row], examples: Sequence[Data]) -> None:
        """Called with each encoded split, before the model is built."""
        return

    # 5. Optional: showing and saving

    def describe(self, row: Row) -> str:
        """A row's input, for the report."""
        inputs = [value for key, value in row.items() if key not in NOT_INPUTS]
        return " | ".join("/".join(one.parts[-2:]) if isinstance(one, Path) else str(one) for one in inputs)

    def show(self, data: Data) -> str:
        """An encoded example with its targets marked, for --check."""
        return outline(data)

    def save(self, model: nn.Module, folder: Path) -> None:
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))

    def restore(self, model: nn.Module, folder: Path) -> None:
        """Load what `save` wrote into a newly built model."""
        safetensors.torch.load_model(model, folder / "model.safetensors")

    def loading_code(self) -> list[str]:
        """For the model card: lines of Python that load what `save` wrote into `folder`."""
        if type(self).save is not Task.save:
            return []
        return [
            "from safetensors.torch import load_file",
            "# For `load_state_dict` of the model that the task's `build_model` returns:",
            'weights = load_file(f"{folder}/model.safetensors")',
        ]
