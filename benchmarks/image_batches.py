"""What a batch of images from a loader worker costs the training process, beside torch's DataLoader.

python -m benchmarks.image_batches

The cost is that process's CPU time to get 64 images of 224 by 224 pixels and to read them once.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.rounds import spread
from evenstep import DatasetTask
from evenstep.config import Config
from evenstep.engine.batching.collating import Collator, MicroBatch
from evenstep.lib.extensions import FastPaths
from evenstep.lib.host import keeping_freed_memory

SIZE, BATCHES, ROUNDS = 64, 40, 3


class Images(DatasetTask):
    criterion = nn.CrossEntropyLoss()

    def datasets(self) -> tuple[list, None]:
        return [(torch.rand(3, 224, 224), 0)] * (SIZE * BATCHES), None

    def build_model(self) -> nn.Module:
        return nn.Identity()


def milliseconds(batches: Iterator[Any]) -> float:
    next(batches)  # starts the worker
    began = time.process_time()
    for images in batches:
        images.sum()
    return 1000 * (time.process_time() - began) / (BATCHES - 1)


def with_evenstep(task: Images) -> float:
    examples = [({"role": "train", "item": item}, [item], True) for item in range(SIZE)]
    plans = [[MicroBatch((examples, None), [*range(SIZE)], [*range(SIZE)], SIZE)]] * BATCHES
    with keeping_freed_memory(), closing(Collator(task, FastPaths(), "").ahead(plans, 1, False, 60)) as made:
        return milliseconds(micro.inputs["inputs"] for (micro,) in made)


def with_torch(task: Images) -> float:
    return milliseconds(images for images, _ in DataLoader(task.by_role["train"], SIZE, num_workers=1))


if __name__ == "__main__":
    torch.set_num_threads(1)
    task = Images(Config())
    turns = [(with_torch(task), with_evenstep(task)) for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*turns))
    print(f"DataLoader {theirs:.1f} ms, evenstep {ours:.1f} ms: {spread([b / a for a, b in turns])} the cost")
