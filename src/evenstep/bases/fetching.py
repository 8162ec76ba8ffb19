"""A DatasetTask's micro-batch in one go. Seeded one by one, items can cost more than a small model."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from evenstep.bases.criteria import Summed
from evenstep.lib.storage import digest
from evenstep.lib.tensors import seed_host
from evenstep.task import Batch

QUICK = 2e-4  # seconds for an item. It decides only which process fetches it.


def try_fetching(items: Sequence[tuple[Any, int]]) -> tuple[bool, bool]:
    """Whether these Datasets' items are the same with any seed, and whether they are quick to fetch."""
    digests, seconds = set(), math.inf
    for seed in range(2):
        seed_host([seed])
        began = time.perf_counter()
        fetched = [dataset[number] for dataset, number in items]
        seconds = min(seconds, time.perf_counter() - began)
        digests.add(content_of(fetched))
    return len(digests) == 1, seconds < QUICK * len(items)


def content_of(items: list[Any]) -> str:
    """A digest. That of an array is far quicker than that of a tensor."""
    return digest(recursively_apply(lambda tensor: tensor.detach().to_dense().cpu().double().numpy(), items))


def fetch_batch(dataset: Any, numbers: list[int], summed: Summed | None) -> tuple[Batch, list[float]] | None:
    """The batch, and each item's targets. None unless the items are plain pairs that stack."""
    item = torch.tensor(numbers)
    if is_tensors(dataset):
        pair = dataset[numbers if type(dataset) is Subset else item]
    else:
        items = [dataset[number] for number in numbers]
        try:
            pair = default_collate(items) if all(isinstance(one, tuple | list) for one in items) else ()
        except (RuntimeError, TypeError):  # the task's `load` or `collate` will name the cause
            return None
    if len(pair) != 2 or not isinstance(pair[1], Tensor):
        return None
    targets = summed.cast(pair[1]) if summed else pair[1]
    counts = summed.counts(targets) if summed else [1.0] * len(numbers)
    return {"inputs": pair[0], "targets": targets, "item": item}, counts


def is_tensors(dataset: Any) -> bool:
    """Such a Dataset takes many numbers at once. A subclass may not."""
    if type(dataset) is Subset:
        return is_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(one.layout == torch.strided for one in dataset.tensors)
