"""Folders of images, with a subfolder for each class."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.readers.files import entries
from evenstep.readers.records import ListedRecords, Records
from evenstep.readers.source import Source
from evenstep.readers.values import image_suffixes

logger = logging.getLogger(__name__)


def files_under(folder: Path) -> Iterator[Path]:
    """In order, without what a file manager leaves behind."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name not in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            yield from files_under(path) if path.is_dir() else [path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in image_suffixes()


def image_table(folder: Path) -> Path | None:
    """The table that labels a folder's images, under the name that `datasets` gives it."""
    return next((path for path in entries(folder) if path.stem == "metadata" and path.is_file()), None)


def open_image_folder(folder: Path, files: list[Path], source: Source) -> Records:
    depth, images = len(folder.parts), list(filter(is_image, files))
    loose = [image for image in images if len(image.parts) == depth + 1]
    if loose and len(loose) < len(images):
        raise UserError(
            f"{folder} has class folders, and also images that are in none: "
            f"{listing((image.name for image in loose), most=3)}. Move those into a class, or away."
        )
    if loose and source.needs_labels:
        raise UserError(f"{folder} has no labels. Give each class a subfolder, or use a table.")
    if unread := [file for file in files if not is_image(file)]:
        logger.warning(
            f"{folder}: passed over {len(unread):,} file(s) that Pillow doesn't open: "
            f"{listing((path.relative_to(folder) for path in unread), most=3)}. Convert any that are images."
        )
    inner = {image.parts[depth : depth + 2] for image in images if len(image.parts) > depth + 2}
    if repeated := [name for name, count in Counter(name for _, name in inner).items() if count > 1]:
        logger.warning(
            f"{folder}: its subfolders are taken for the classes, but hold {listing(repeated, 3)}. "
            f"If those are the classes, pick a subfolder with --{source.role}_split."
        )
    records: list[dict[str, Any]] = [
        {"image": image.absolute()} | ({} if loose else {"label": image.parts[depth]}) for image in images
    ]
    return ListedRecords(str(folder), records)
