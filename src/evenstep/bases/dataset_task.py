"""The parts of a PyTorch script as a task: its Datasets, its model and its criterion."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from evenstep.bases.classifying import likeliest
from evenstep.bases.criteria import Summed, is_matched
from evenstep.bases.fetching import content_of, fetch_batch, try_fetching
from evenstep.config import DataFlags, ReadingFlags
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import Extensions
from evenstep.lib.metrics import score
from evenstep.lib.metrics.inputs import CLASSES, INPUTS_OF
from evenstep.lib.readers import Row, Source
from evenstep.lib.storage import digest
from evenstep.lib.tensors import Unwritten, seed_host
from evenstep.task import Batch, Data, Example, Prediction, Task

OF_THE_ENGINE = {"eval_share", "max_train_samples", "max_eval_samples"}
OF_FILES = {flag.name for group in (DataFlags, ReadingFlags) for flag in fields(group)} - OF_THE_ENGINE
ITEMS_COMPARED = 8
OF_FETCHING = ("load", "collate", "count_targets", "loss_counts")
MOST_VALUES = 1000  # of one prediction. A larger one, such as a mask, is scored but not written.


class DatasetTask(Task):
    """A row is only an item's number. The item is fetched each time that it is used, and never stored."""

    criterion: Any = None
    """A loss module of torch.nn, with its usual mean. `datasets` may set it, as for class weights."""

    own_randomness = False
    """Whether the Dataset may draw from a generator that --seed doesn't reach. No two runs then agree."""

    sample = "the task's Dataset"

    @abstractmethod
    def datasets(self) -> tuple[Any, Any]:
        """The Dataset to train on, and one to evaluate on or None. Their items are (inputs, target).

        For eval.py the first may be None, and items that are only to be predicted may be (inputs,).
        """

    @cached_property
    def by_role(self) -> dict[str, Any]:
        """`datasets` is called once more for each further file in --eval_data."""
        found = dict(zip(("train", "eval"), self._checked_datasets()))
        for name in self.config.other_sets:
            with self.config.on_eval_set(name):
                found[f"eval {name}"] = self._checked_datasets()[1]
        return found

    def _checked_datasets(self) -> tuple[Any, Any]:
        seed_host([self.config.seed])  # so that every process draws the same random_split
        pair = self.datasets()
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise UserError("`datasets` must return two things: (train, eval), or (train, None).")
        for dataset in (one for one in pair if one is not None):
            if isinstance(dataset, DataLoader | IterableDataset) or not hasattr(dataset, "__len__"):
                raise UserError(
                    f"`datasets` returned a {type(dataset).__name__}, which has no items by number. "
                    "Return a Dataset with __len__ and __getitem__; for a DataLoader, its `.dataset`."
                )
        return pair

    def _extensions(self) -> Extensions:
        return DatasetExtensions(self)

    @cached_property
    def _fetching(self) -> tuple[bool, bool]:
        """Whether `fetch_batch` may stand in for the task's methods, and whether items come quickly."""
        own = {name for name in OF_FETCHING if getattr(type(self), name) is not getattr(DatasetTask, name)}
        if "load" in own:
            return False, False
        rows = (row for role in self._labelled for row in self._some_rows(role))
        are_fixed, are_quick = try_fetching([(self.by_role[row["role"]], row["item"]) for row in rows])
        return are_fixed and not (own or self.padding), are_quick

    def _some_rows(self, role: str) -> list[Row]:
        size = len(self.by_role[role])
        return [{"role": role, "item": item} for item in range(0, size, -(-size // ITEMS_COMPARED))]

    @cached_property
    def summed(self) -> Summed | None:
        """None for a task with a `loss` of its own, in which each item counts once."""
        if type(self).loss is not DatasetTask.loss and not is_matched(self.criterion):
            return None
        if self.criterion is None:
            raise UserError(f"Set `criterion` on {type(self).__name__}, as in criterion = nn.MSELoss().")
        return Summed(self.criterion)

    @cached_property
    def classifies(self) -> bool:
        """Whether an item has one class, and not one for each pixel or token."""
        target = self._first_target
        has_classes = self.summed and self.summed.of_classes and target is not None
        return bool(has_classes and target.ndim == int(target.is_floating_point()))

    @cached_property
    def _labelled(self) -> list[str]:
        """The roles whose items have targets."""
        roles = (role for role, dataset in self.by_role.items() if dataset is not None and len(dataset))
        return [role for role in roles if role == "train" or not lacks_target(self.by_role[role][0])]

    @cached_property
    def _first_target(self) -> Any:
        return self.load({"role": self._labelled[0], "item": 0}, None)["targets"] if self._labelled else None

    metrics: Any = property(lambda self: ("accuracy", "f1") if self.classifies else ())
    report_kind: Any = property(lambda self: "classes" if self.classifies else "other")

    def read(self, source: Source) -> Iterator[Row]:
        named = self.config.current_set
        dataset = self.by_role[role := f"eval {named}" if named else source.role]
        size = 0 if dataset is None else len(dataset)
        if not size:
            raise UserError(
                f"`datasets` returned no items for the role `{source.role}`. --{source.role}_data does "
                f"nothing, unless it reads self.config.{source.role}_data."
            )
        mark = self.fingerprint(role)
        return ({"role": role, "item": item, "of": mark} for item in range(size))

    def fingerprint(self, role: str) -> str:
        """A digest of a few targets, to notice other data on another process or at a resume."""
        first, again = ([self.load(row, None) for row in self._some_rows(role)] for _ in range(2))
        if content_of(first) != content_of(again):
            if self.own_randomness or not self.config.rules.strict:
                return ""
            raise UserError(
                "The Dataset draws random numbers that --seed doesn't reach, so results would depend on the "
                "devices. Draw from torch, numpy.random or random, and not from a generator of its own. To "
                "go on without the promise, set `own_randomness = True` on the task."
            )
        targets = [item.get("targets") for item in first]  # rounded, since machines differ in the last bits
        return digest([target.half() if isinstance(target, Tensor) else target for target in targets])

    def input_of(self, row: Row) -> None:
        return None

    def encode(self, row: Row) -> Example:
        """Items that are padded are fetched once beforehand, since steps are split by length."""
        data = {"role": row["role"], "item": row["item"]}
        loaded = self.load(data, None) if self.padding else {}
        length = max((len(loaded[key]) for key in self.padding if key in loaded), default=1)
        return Example(data, length, targets=int(row["role"] in self._labelled))

    def load(self, data: Data, rng: np.random.Generator | None) -> Data:
        is_labelled = data["role"] in self._labelled
        # Transforms draw from the global generators: differently in each epoch, but alike in evaluation.
        seed_host(rng.integers(2**32, size=4).tolist() if rng else [self.config.seed, data["item"]])
        item = self.by_role[data["role"]][data["item"]]
        if not is_labelled and lacks_target(item):
            return {"inputs": item[0] if isinstance(item, tuple | list) else item, "item": data["item"]}
        if not (is_labelled and isinstance(item, tuple | list) and len(item) == 2):
            raise UserError(
                f"Item {data['item']} of the Dataset is a {type(item).__name__}, and not a pair. Return "
                "(inputs, target) from __getitem__; several inputs go into one tuple or dict. Only a Dataset "
                "to predict for may lack targets, and then in all of its items."
            )
        target = self.summed.cast(torch.as_tensor(item[1])[None])[0] if self.summed else item[1]
        return {"inputs": item[0], "targets": target, "item": data["item"]}

    def count_targets(self, loaded: Data) -> float:
        """What the criterion's own mean would divide this item's loss by."""
        if "targets" not in loaded:
            return 0
        return self.summed.count(loaded["targets"]) if self.summed else 1

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        try:
            batch = super().collate(examples, length) if self.padding else default_collate(examples)
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"The Dataset's items can't be stacked ({error}). Make them tensors of one shape, or pad "
                'them: padding = {"inputs": 0} on the task.'
            ) from error
        return in_float32(batch)

    def loss(self, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        return (self.summed or Summed(self.criterion))(output, batch["targets"])

    def predict(self, model: nn.Module, output: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        line, metrics = {"item": batch["item"], "prediction": output}, self._metric_names
        line["label"] = targets = batch.get("targets")
        if self.summed and self.summed.of_classes:
            line |= likeliest(output, metrics) if output.ndim == 2 else {"prediction": output.argmax(dim=1)}
            if targets is not None and targets.is_floating_point():
                line["label"] = targets.argmax(dim=1)
        line = {key: value for key, value in line.items() if isinstance(value, Tensor)}
        large = {key: line.pop(key) for key in ("prediction", "label") if is_large(line.get(key))}
        is_scored = targets is not None and (metrics or type(self).measure is not DatasetTask.measure)
        return line | {f"large {key}": value for key, value in large.items() if is_scored}

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        line = {"item": row["item"], "prediction": None} | super().decode(row, predicted)
        for key in (key for key in ("prediction", "label") if f"large {key}" in line):
            values = np.array(line.pop(f"large {key}"))
            line[key] = values.astype(np.float32 if values.dtype.kind == "f" else np.int32).view(Unwritten)
        if self.classifies and line.get("label") == getattr(self.criterion, "ignore_index", None):
            line.pop("label", None)
        return line

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """Where each pixel or token has a class, those that the criterion counts are scored as rows are."""
        pairs = [(line["prediction"], line["label"]) for line in lines if "label" in line]
        if not (pairs and self._scores_positions and all(np.shape(a) == np.shape(b) for a, b in pairs)):
            return super().measure(lines, loss)
        predicted, true = (np.concatenate([np.ravel(one) for one in side]) for side in zip(*pairs))
        counted = true != getattr(self.criterion, "ignore_index", None)
        return score(self._metric_names, predicted[counted], true[counted])

    @property
    def _scores_positions(self) -> bool:
        are_of_classes = {INPUTS_OF.get(name) for name in self._metric_names} == {CLASSES}
        is_plain = are_of_classes and type(self).metric_value is DatasetTask.metric_value
        return bool(is_plain and self.summed and self.summed.of_classes and not self.classifies)

    def describe(self, row: Row) -> str:
        return f"item {row['item']}"

    def show(self, data: Data) -> str:
        return super().show(self.load(data, None))


def in_float32(batch: Batch) -> Batch:
    return {k: v.float() if getattr(v, "dtype", None) == torch.float64 else v for k, v in batch.items()}


def is_large(values: Tensor | None) -> bool:
    return values is not None and values.shape[1:].numel() > MOST_VALUES


def lacks_target(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return len(item) == 1 or (len(item) == 2 and item[1] is None)
    return isinstance(item, Tensor | np.ndarray)


@dataclass
class DatasetExtensions(Extensions):
    task: DatasetTask

    caches, seeds_its_loading, numbers_its_rows = False, True, True
    flags_to_read = sorted(OF_FILES)

    @property
    def eval_sample(self) -> str | None:  # type: ignore[override]
        return None if self.task.by_role["eval"] is None else self.task.sample

    @property
    def loads_quickly(self) -> bool:  # type: ignore[override]
        return self.task._fetching[1]

    def count_targets(self, loaded: Data) -> float:
        return self.task.count_targets(loaded)

    @property
    def unseeded_batch(self) -> Callable | None:  # type: ignore[override]
        return self.fetch if self.task._fetching[0] else None

    def fetch(self, examples: list[Data]) -> tuple[Batch, list[float]] | None:
        task, role = self.task, examples[0]["role"]
        if role not in task._labelled:
            return None
        fetched = fetch_batch(task.by_role[role], [data["item"] for data in examples], task.summed)
        return fetched and (in_float32(fetched[0]), fetched[1])

    def has_targets(self, batch: Batch) -> bool:
        """A task's own `collate` may call them otherwise."""
        roles = (role for role, dataset in self.task.by_role.items() if dataset is not None)
        return "targets" in batch or list(roles) == self.task._labelled

    def doubtful_count(self) -> str | None:
        task, summed, target = self.task, self.task.summed, self.task._first_target
        has_own_loss = type(task).loss is not DatasetTask.loss and task.config.rules.strict
        if not (has_own_loss and summed) or target is None or summed.counts_items(target):
            return None
        return (
            f"the terms that {summed.name} counts, which are {summed.count(target):,.4g} for the first item"
        )
