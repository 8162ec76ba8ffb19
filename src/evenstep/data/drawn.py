"""The image task's sample: class folders of shapes, drawn once into the cache."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from evenstep.data.cache import cache_folder
from evenstep.runs import written_aside

DRAWN_SAMPLE = "sample:shapes"
CORNERS = {"triangle": 3, "square": 4, "circle": 32}


def drawn_shapes() -> Path:
    folder = cache_folder() / "shapes"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with written_aside(folder) as partial:
                draw_into(partial)
    return folder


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
