"""A DatasetTask's items are fetched in one go only where that gives what one by one does."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from evenstep import DatasetTask
from evenstep.config import Config
from evenstep.engine.batching.collating import Collator, MicroBatch
from evenstep.lib.extensions import FastPaths, extensions_of

POINTS = torch.rand(40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 1, 2, -100, 1] * 8)
RARE = 7  # an item that the start doesn't try


class Made:
    def __init__(self, noise=lambda number: 0, target=lambda number: int(CLASSES[number])):
        self.noise, self.target = noise, target

    def __len__(self):
        return len(POINTS)

    def __getitem__(self, number):
        return POINTS[number] + self.noise(number), self.target(number)


def task_with(dataset):
    class Task(DatasetTask):
        criterion = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.2]))
        datasets, build_model = lambda self: (dataset, None), None

    return Task(Config())


DATASETS = {
    "tensors": (TensorDataset(POINTS, CLASSES.int()), True),
    "a subset": (Subset(TensorDataset(POINTS, CLASSES), range(39, 0, -1)), True),
    "a class of its own": (Made(), True),
    "soft targets": (TensorDataset(POINTS, POINTS.softmax(dim=1)), True),
    "targets as lists": (Made(target=lambda number: POINTS[number].tolist()), False),
    "always draws": (Made(lambda number: torch.randn(3)), False),
    "seldom draws from torch": (Made(lambda number: number == RARE and torch.randn(3)), False),
    "seldom draws from NumPy": (Made(lambda number: number == RARE and np.random.randn()), False),
    "seldom draws from Python": (Made(lambda number: number == RARE and random.random()), False),
    "reads the seed": (Made(lambda number: np.random.default_rng(torch.initial_seed()).random()), False),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_batch_is_the_same_either_way(name, monkeypatch):
    dataset, is_in_one_go = DATASETS[name]
    task, numbers = task_with(dataset), [3, RARE, 12, 1]
    examples = [({"role": "train", "item": number}, [42, 0, number], True) for number in numbers]
    planned = [MicroBatch((examples, None), [*numbers, -1], [0, 1, 2, 3], 5)]
    (expected,) = Collator(task, FastPaths(), "", loads_one_by_one=True)[planned]
    loads, load = [], task.load
    monkeypatch.setattr(task, "load", lambda *args: loads.append(args) or load(*args))
    (made,) = Collator(task, FastPaths(), "")[planned]
    torch.testing.assert_close(made.inputs, expected.inputs, rtol=0, atol=0)
    assert made.targets == expected.targets and len(made.inputs["item"]) == 5
    assert (not loads) == is_in_one_go


def test_only_slow_items_are_worth_a_worker_on_a_cpu():
    assert extensions_of(task_with(TensorDataset(POINTS, CLASSES))).loads_quickly
    assert not extensions_of(task_with(Made(lambda number: time.sleep(0.002) or 0))).loads_quickly
