"""Padding sequences, showing values, and seeding the host."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100
"""The label of a position that isn't a target."""


class Unwritten(np.ndarray):
    """A value in a row's line that is scored, but too large for predictions.jsonl."""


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


def outline(value: Any) -> str:
    """Small values as they are, and large ones by their shape."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {outline(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return f"[{', '.join(map(outline, value[:4]))}{', ...' if len(value) > 4 else ''}]"
    return str(value) if np.prod(np.shape(value)) <= 16 else f"shape {tuple(np.shape(value))}"


def seed_host(key: Sequence[int]) -> None:
    """For code that draws from the global generators. `set_seed` would also touch the device."""
    set_host_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def set_host_seed(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
