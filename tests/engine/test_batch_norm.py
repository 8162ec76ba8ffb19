"""The written-out BatchNorm against torch's own on a CPU. xla/test_xla.py compares whole runs."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from evenstep.engine.model.batch_norm import WrittenOut, normalize_anywhere


class Activated(nn.BatchNorm2d):
    def forward(self, values):
        return super().forward(values).tanh()


def two_alike(**options):
    torch.manual_seed(0)
    norm = Activated(4, **options)
    for tensor in filter(torch.is_floating_point, norm.state_dict().values()):
        tensor.uniform_(0.5, 2)
    return norm, deepcopy(norm)


def outcome(norm, values, output):
    gradients = torch.autograd.grad(output.square().sum(), [values, *norm.parameters()])
    return output, gradients, norm.running_mean, norm.running_var


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}]
)
def test_it_gives_torchs_outputs_gradients_and_statistics(options, training):
    ours, torchs = (norm.train(training) for norm in two_alike(**options))
    values = torch.randn(3, 4, 2, 1, requires_grad=True)
    with WrittenOut():
        output = ours(values)
    torch.testing.assert_close(outcome(ours, values, output), outcome(torchs, values, torchs(values)))


def test_one_pixel_is_normalized_as_in_evaluation():
    (ours, torchs), pixel = two_alike(), torch.randn(1, 4, 1, 1, requires_grad=True)
    found = outcome(ours, pixel, normalize_anywhere(ours.forward, pixel))
    torch.testing.assert_close(found, outcome(torchs, pixel, torchs.eval()(pixel)))
