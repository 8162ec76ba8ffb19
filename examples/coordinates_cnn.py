"""A LeNet that finds the five landmarks of a face, as 10 coordinates, in images that it draws itself.

accelerate launch train.py --config recipes/coordinates_cnn.yaml
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import nn

from evenstep import DatasetTask, option

SIDE = 32
FACE = np.array([[-0.4, -0.35], [0.4, -0.35], [0.0, 0.05], [-0.3, 0.5], [0.3, 0.5]])  # eyes, nose, mouth


def draw_face(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    angle, size = rng.uniform(-0.5, 0.5), rng.uniform(0.25, 0.4)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    points = (FACE @ turn * size + rng.uniform(0.3, 0.7, 2)).astype(np.float32)
    image = Image.new("L", (4 * SIDE, 4 * SIDE))
    for x, y in points * 4 * SIDE:
        ImageDraw.Draw(image).ellipse((x - 5, y - 5, x + 5, y + 5), fill=255)
    return np.asarray(image.reduce(4), dtype=np.float32)[None] / 255, points.flatten()


class Coordinates(DatasetTask):
    @dataclass
    class Options:
        images: int = option(4000, "How many faces to draw.", least=1)
        beta: float = option(0.05, "Where SmoothL1 turns from a square into a line.", least=0)

    metrics = ("mae",)

    def datasets(self) -> tuple[list, list | None]:
        """A list of pairs is a Dataset too. Any --eval_data asks for other faces, and not held-out ones."""
        self.criterion = nn.SmoothL1Loss(beta=self.options.beta)
        return self.faces(seed=0), self.faces(seed=1) if self.config.eval_data else None

    def faces(self, seed: int) -> list:
        rng = np.random.default_rng(seed)
        return [draw_face(rng) for _ in range(self.options.images)]

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            nn.Flatten(),  # keeps the batch axis, where view(-1, n) would hide a wrong n in it
            *(nn.Linear(16 * 5 * 5, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        labels = np.array([line["label"] for line in lines])
        return super().measure(lines, loss) | {
            "mae_of_the_mean": float(np.abs(labels - labels.mean(0)).mean())
        }
