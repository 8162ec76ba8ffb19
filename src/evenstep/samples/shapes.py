"""sample:shapes, the image task's sample: class folders of shapes, drawn once into the cache."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CORNERS = {"triangle": 3, "square": 4, "circle": 32}


def draw_into(folder: Path) -> None:
    rng = np.random.RandomState(0)
    for name, corners in CORNERS.items():
        (folder / name).mkdir(parents=True)
        for number in range(120):
            image = Image.new("RGB", (48, 48), tuple(rng.randint(0, 90, 3).tolist()))
            circle = (*rng.randint(20, 29, 2).tolist(), int(rng.randint(13, 20)))
            colour = tuple(rng.randint(140, 256, 3).tolist())
            ImageDraw.Draw(image).regular_polygon(circle, corners, int(rng.randint(-20, 21)), colour)
            image.save(folder / name / f"{number:03}.png")
