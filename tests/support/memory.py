"""Counts the bytes of live tensors, as a GPU's allocator would. It works on fake tensors too."""

import math
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """Of the tensors made while it is entered. Beyond `capacity`, it runs out of memory."""

    def __init__(self, capacity=math.inf):
        super().__init__()
        self.capacity, self.live, self.now, self.peak = capacity, set(), 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, before = operation(*args, **kwargs or {}), self.now
        given = {id(storage) for storage in storages_of((args, kwargs))}
        for storage in storages_of(result):
            if id(storage) not in given and id(storage) not in self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        if self.now > max(self.capacity, before):
            raise torch.OutOfMemoryError(f"out of memory: {self.now:,} bytes of {self.capacity:,}")
        self.peak = max(self.peak, self.now)
        return result

    def free(self, key, size):
        self.live.remove(key)
        self.now -= size


def storages_of(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
