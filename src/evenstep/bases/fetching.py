"""A DatasetTask's micro-batch in one go. Seeded one by one, items can cost more than a small model."""

import json
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from evenstep.bases.criteria import Summed
from evenstep.lib.storage import plain_content
from evenstep.lib.tensors import seed_host
from evenstep.task import Batch

QUICK = 2e-4  # seconds for an item. It decides only which process fetches it.


def try_fetching(items: Sequence[tuple[Any, int]]) -> tuple[bool, bool]:
    """Whether these Datasets' items are the same with any seed, and whether they are quick to fetch."""
    contents, seconds = set(), math.inf
    for seed in range(2):
        seed_host([seed])
        began = time.perf_counter()
        fetched = [dataset[number] for dataset, number in items]
        seconds = min(seconds, time.perf_counter() - began)
        contents.add(content_of(fetched))
    return len(contents) == 1, seconds < QUICK * len(items)


def content_of(items: list[Any]) -> str:
    """To compare them. A digest of a tensor's bytes is far quicker than one of its numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            dense = value.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
            value = dense.flatten().view(torch.uint8).numpy()
        return plain_content(value)

    return json.dumps(items, sort_keys=True, default=plain)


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
