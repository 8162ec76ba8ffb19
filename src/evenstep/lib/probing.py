"""Trying a model out without changing it, and saying where it raised."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.lib.abridging import abridged
from evenstep.lib.layers import holder_of_weights, scratch_buffers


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
    kept = [(table, table.copy()) for table in tables if table]  # most are for hooks, and empty
    versions = [weight._version for weight in model.parameters()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), scratch_buffers(model):
            yield
    finally:
        # A model that has rewritten its weights, as RWKV does to evaluate, needs its record of that.
        if versions == [weight._version for weight in model.parameters()]:
            for table in filter(None, tables):
                table.clear()
            for table, before in kept:
                table.update(before)


@contextmanager
def computing_in_float32(model: nn.Module) -> Iterator[None]:
    """For the probes, which compare to float32 rounding. Each matrix is widened only while it is used.

    A large model is `abridged`.
    """
    held = {weight: weight.data for weight in model.parameters() if weight.element_size() == 2}

    def widen(module: nn.Module, args: Any) -> None:
        for weight in held.keys() & holder_of_weights(module).parameters(recurse=False):
            weight.data = held[weight].float()

    def narrow(module: nn.Module, args: Any, output: Any) -> None:
        for weight in held.keys() & holder_of_weights(module).parameters(recurse=False):
            weight.data = held[weight]

    with abridged(model), ExitStack() as hooks:
        for part in model.modules() if held else ():
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(narrow, always_call=True))
        yield
