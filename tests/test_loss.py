"""A step's loss and gradient are those of plain torch, and a 0-d loss gathers, on any number of processes."""

import pytest
import torch
from torch import nn

from evenstep import Example, Task
from tests.support import gathers
from tests.support.launch import Group, train

ROWS = [[0.5], [1.0, -2.0, 3.0, 0.25], [2.0, 1.0], [-1.0, 4.0, 0.5, 0.5, 1.5], [3.0]]
SLOPE = 0.5


class Squares(Task):
    """Rows with uneven numbers of targets, so that a mean of means is far off."""

    sample, padding = "ROWS", {"inputs": 0.0}

    def read(self, source):
        return [{"values": values} for values in ROWS]

    def encode(self, row):
        return Example({"inputs": row["values"]}, length=len(row["values"]), targets=len(row["values"]))

    def build_model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, SLOPE)
        return model

    def forward(self, model, batch):
        return model(batch["inputs"][..., None])

    def loss(self, output, batch):
        return output.square().sum(dim=(1, 2))


@pytest.mark.parametrize("processes", [1, 2])
def test_the_loss_is_the_mean_over_all_targets_of_the_global_batch(tmp_path, processes):
    slope = torch.tensor(SLOPE, requires_grad=True)
    loss = (slope * torch.tensor(sum(ROWS, []))).square().mean()
    loss.backward()
    flags = ["--task", f"{__file__}:Squares", "--eval_share", 0, "--batch_size", len(ROWS), "--max_steps", 1]
    (step,) = train(tmp_path, *flags, "--max_micro_batch_size", 2, processes=processes).ok().steps
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), slope.grad.item()), rel=1e-5)


def test_a_0_d_loss_gathers():
    Group(gathers.on_cpu, processes=2).wait().ok()
