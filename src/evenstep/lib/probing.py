"""Trying a model out without changing it, and saying where it raised."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from evenstep.lib.layers import scratch_buffers


def raised(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__} at {locate_error(error)}: {first_line}"


def locate_error(error: BaseException) -> str:
    """The last line outside torch, and outside the code that watches it for --check."""
    frames = traceback.extract_tb(error.__traceback__)
    skipped = (Path(torch.__file__).parent, Path(__file__).parents[1] / "engine/check")
    outside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, skipped))]
    last = (outside or frames)[-1]
    return f"{Path(last.filename).name}, line {last.lineno}"


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """A forward pass may change a model: a short input turns BigBird's sparse attention off for good."""
    tables = [vars(part) for part in model.modules()]
    tables += [inner for table in tables for inner in table.values() if isinstance(inner, dict)]
    kept, versions = [dict(table) for table in tables], [weight._version for weight in model.parameters()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), scratch_buffers(model):
            yield
    finally:
        # A model that has rewritten its weights, as RWKV does to evaluate, needs its record of that.
        if versions == [weight._version for weight in model.parameters()]:
            for table, before in zip(tables, kept):
                table.clear()
                table.update(before)
