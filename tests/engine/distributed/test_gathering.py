import re

import pytest
import torch

from examples import minimal_loop
from tests.support import gathers
from tests.support.launch import Group, run_script


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_gather_mean_takes_any_shape_of_loss(processes):
    Group(gathers.on_cpu, processes=processes).wait().ok()


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_the_minimal_loop_matches_plain_torch(processes):
    output = Group(run_script, "examples/minimal_loop.py", processes=processes).wait().ok().output
    inputs, labels = minimal_loop.make_data()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for epoch in range(3):
        for rows in torch.randperm(101, generator=torch.Generator().manual_seed(epoch)).split(16):
            loss = torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert [float(loss) for loss in re.findall(r"loss (\S+)", output)] == pytest.approx(losses, rel=1e-4)
