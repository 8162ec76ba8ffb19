"""A LeNet that finds the five landmarks of a face, as 10 coordinates, in images that it draws itself.

accelerate launch train.py --config recipes/coordinates_cnn.yaml
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor, nn

from evenstep import Example, Row, Source, Task, option

SIDE = 32
FACE = np.array([[-0.4, -0.35], [0.4, -0.35], [0.0, 0.05], [-0.3, 0.5], [0.3, 0.5]])  # eyes, nose, mouth


class Coordinates(Task):
    @dataclass
    class Options:
        images: int = option(4000, "How many faces to draw.", least=1)
        beta: float = option(0.05, "Where SmoothL1 turns from a square into a line.", least=0)

    sample = "faces"  # `read` opens no file, so this is only a name
    metrics = ("mae",)

    def read(self, source: Source) -> Iterator[Row]:
        rng = np.random.default_rng(0 if source.role == "train" else 1)
        for _ in range(self.options.images):
            angle, size = rng.uniform(-0.5, 0.5), rng.uniform(0.25, 0.4)
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            points = FACE @ turn * size + rng.uniform(0.3, 0.7, 2)
            yield {"label": points.flatten().tolist()}

    def encode(self, row: Row) -> Example:
        points = np.array(row["label"], dtype=np.float32)
        image = Image.new("L", (4 * SIDE, 4 * SIDE))
        for x, y in points.reshape(5, 2) * 4 * SIDE:
            ImageDraw.Draw(image).ellipse((x - 5, y - 5, x + 5, y + 5), fill=255)
        pixels = np.asarray(image.reduce(4), dtype=np.float32)[None] / 255
        return Example({"inputs": pixels, "points": points}, targets=len(points))

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            nn.Flatten(),  # keeps the batch axis, where view(-1, n) would hide a wrong n in it
            *(nn.Linear(16 * 5 * 5, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )

    def loss(self, output: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """A sum for each image, over its 10 targets."""
        errors = nn.functional.smooth_l1_loss(
            output, batch["points"], beta=self.options.beta, reduction="none"
        )
        return errors.sum(dim=1)

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        labels = np.array([line["label"] for line in lines])
        return super().measure(lines, loss) | {
            "mae_of_the_mean": float(np.abs(labels - labels.mean(0)).mean())
        }

    def describe(self, row: Row) -> str:
        return "a face with its nose at ({:.2f}, {:.2f})".format(*row["label"][4:6])
