"""An image file as the 8-bit picture that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from evenstep.errors import UserError

ODD_RANGE = "have an image whose values don't fit its depth, so it is dark or clipped; rescale those files"


@contextmanager
def opened(source: Path | bytes, place: str) -> Iterator[Image.Image]:
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as file:
            yield file
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read the image {place}: {error}. Replace or remove it.") from error


def open_image(source: Path | bytes, place: str) -> Image.Image:
    """Upright, scaled by its depth, and laid on white. `convert` would clip it, or show what is hidden."""
    with opened(source, place) as file:
        image = ImageOps.exif_transpose(file)
        image.load()
    if is_deep(image):
        values = np.nan_to_num(np.asarray(image))
        return Image.fromarray(np.clip(values * (255 / white_in(values)), 0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def range_warnings(source: Path | bytes, place: str) -> dict[str, str] | None:
    """12 bits in a 16-bit file can't be told from a dark picture, so they aren't stretched."""
    with opened(source, place) as image:
        if not is_deep(image):
            return None
        values = np.nan_to_num(np.asarray(image))
    low, high, white = values.min(), values.max(), white_in(values)
    is_odd = low < 0 or high > white or 0 < high <= white / 4
    return {ODD_RANGE: f"{place} runs from {low:g} to {high:g}, where white is {white}."} if is_odd else None


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def white_in(values: np.ndarray) -> int:
    """32-bit types have no white of their own, so they get the first usual one that holds their values."""
    usual = () if values.itemsize == 2 else (1, 255)
    return next((white for white in usual if values.max() <= white * 1.05), 65535)
