"""The smallest job that people bring: three layers, on tensors in memory."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from evenstep import DatasetTask


class MLP(DatasetTask):
    criterion = nn.CrossEntropyLoss()

    def datasets(self) -> tuple[TensorDataset, None]:
        features = torch.randn(16_000, 64)
        return TensorDataset(features, features[:, :10].argmax(dim=1)), None

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )
