"""The cheapest task: a slope that begins at 0. Tests that edit it work on a copy."""

import torch
from torch import nn

from evenstep import Column, Example, Task


class Line(Task):
    layouts = [(Column("x", kind="raw"), Column("label", ("y",), "raw", is_label=True))]

    def encode(self, row):
        return Example({"inputs": [float(row["x"])], "y": float(row["label"])})

    def build_model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def loss(self, output, batch):
        return torch.square(output[:, 0] - batch["y"])

    def measure(self, lines, loss):
        return dict.fromkeys(["rmse", "val_MAPE", "oddness"], loss**0.5)
