"""An image file as the 8-bit picture that a viewer shows."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from evenstep.lib.errors import UserError


@contextmanager
def opened(source: Path | bytes, place: str) -> Iterator[Image.Image]:
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as file:
            yield file
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read the image {place}: {error}. Replace or remove it.") from error


def open_image(source: Path | bytes, place: str, white: float | None = None) -> Image.Image:
    """Upright, scaled by its depth, and laid on white. `convert` would clip it, or show what is hidden."""
    with opened(source, place) as file:
        image = ImageOps.exif_transpose(file)
        image.load()
    if is_deep(image):
        values = np.nan_to_num(np.asarray(image))
        return Image.fromarray(
            np.clip(values * (255 / (white or white_in(values))), 0, 255).round().astype(np.uint8)
        )
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def deep_range(source: Path | bytes, place: str) -> tuple[float, float] | None:
    """The darkest and the brightest value of an image of more than 8 bits, as fractions of its white."""
    with opened(source, place) as image:
        if not is_deep(image):
            return None
        values = np.nan_to_num(np.asarray(image))
    return float(values.min()) / white_in(values), float(values.max()) / white_in(values)


def refuse_clipped(source: Path | bytes, place: str) -> None:
    low, high = deep_range(source, place) or (0, 1)
    if low < -0.05 or high > 1.05:
        raise UserError(
            f"The image {place} has values below black or above white, which would be clipped. Rescale it, "
            "or give the value of white with --image_white to clip there."
        )


def refuse_all_dark(images: Iterable[tuple[Path | bytes, str]]) -> None:
    """12 bits in a 16-bit file can't be told from a dark picture."""
    dark = None
    for source, place in images:
        if found := deep_range(source, place):
            if found[1] > 0.25:
                return
            dark = dark or (place if found[1] else None)
    if dark:
        raise UserError(
            f"The images of more than 8 bits, such as {dark}, would all be nearly black. Give their value of "
            "white with --image_white: 4095 for 12 bits, or 65535 if they are just dark."
        )


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def white_in(values: np.ndarray) -> int:
    """32-bit types have no white of their own, so they get the first usual one that holds their values."""
    usual = () if values.itemsize == 2 else (1, 255)
    return next((white for white in usual if values.max() <= white * 1.05), 65535)
