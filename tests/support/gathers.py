"""What a user's own loop does with the gathers. It runs on every process, on any backend."""

import pytest
import torch

from evenstep import gather_mean
from evenstep.engine.distributed.gathering import from_everyone


def assert_gathers(accelerator):
    count, me, device = accelerator.num_processes, accelerator.process_index, accelerator.device
    sizes = range(1, count + 1)
    weighted = sum(size * size for size in sizes) / sum(sizes)
    mine = float(me + 1)
    cases = [
        (torch.tensor(mine, device=device, requires_grad=True), mine, weighted),
        (mine, torch.tensor(me + 1), weighted),
        (torch.full((me + 1,), mine, device=device), 1, weighted),  # by example, of unequal lengths
        (torch.full((me + 1,), mine), me + 1, weighted),
        (torch.tensor([mine - 1, mine + 1]), 6 * mine, weighted),  # by device
        (torch.tensor([0.0, 4.0], dtype=torch.bfloat16), torch.tensor([1, 3]), 3.0),
        (5.0 if me == 0 else float("nan"), int(me == 0), 5.0),
        (torch.ones(int(me == 0)), 1, 1.0),
    ]
    for loss, weight, expected in cases:
        mean = gather_mean(accelerator, loss, weight)
        assert mean.shape == () and mean.item() == pytest.approx(expected)
    assert from_everyone(accelerator, "é" * 3000 * me) == ["é" * 3000 * process for process in range(count)]


def on_cpu():
    from accelerate import Accelerator

    assert_gathers(Accelerator(cpu=True))
