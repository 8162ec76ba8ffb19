"""What the probes share. Each tries something on a few examples, against the model's own outputs."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.layers import scratch_buffers

SHORT = 9  # tokens


class Unfit(Exception):
    """Why a fast path doesn't suit a model."""


@contextmanager
def trying(name: str, outcomes: dict[str, str | None], model: nn.Module) -> Iterator[None]:
    """Around a fast path's probe. Its outcome is None if it passed, and otherwise the reason."""
    try:
        with left_as_found(model):
            yield
        outcomes[name] = None
    except Exception as error:  # whatever a model raises, the plain path may still work
        outcomes[name] = str(error) if isinstance(error, Unfit) else f"the probe raised {raised(error)}"


def raised(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__} at {locate_error(error)}: {first_line}"


def locate_error(error: BaseException) -> str:
    """The last line outside torch, and outside the code that watches it for --check."""
    frames = traceback.extract_tb(error.__traceback__)
    passed_over = (Path(torch.__file__).parent, Path(__file__).parents[1] / "check")
    outside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, passed_over))]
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


def probe_inputs(model: Any, longest: int = SHORT) -> tuple[dict[str, Tensor], list[int]]:
    """A few examples of uneven length, in ordinary tokens."""
    lengths, size = [longest, 5, 3, 2], model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(size // 4, size // 2, (4, longest), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}, lengths


def alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= 2e-5 * second.abs().max())


def stack_of(model: nn.Module) -> nn.Module:
    """The module that holds the list of layers."""
    for part in model.modules():
        if any(isinstance(child, nn.ModuleList) for child in part.children()):
            return part
    raise Unfit("the model has no list of layers")
