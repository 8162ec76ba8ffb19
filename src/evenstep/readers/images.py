"""Folders of images, with a subfolder for each class."""

from pathlib import Path
from typing import Any

from evenstep.errors import UserError, listing
from evenstep.readers.files import entries
from evenstep.readers.records import ListedRecords, Records
from evenstep.readers.source import Source
from evenstep.readers.values import IMAGE_SUFFIXES


def image_files(folder: Path) -> list[Path]:
    """Every image under a folder, in order."""
    found: list[Path] = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            found += image_files(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            found.append(path)
    return found


def image_table(folder: Path) -> Path | None:
    """The table that labels a folder's images, under the name that `datasets` gives it."""
    return next((path for path in entries(folder) if path.stem == "metadata" and path.is_file()), None)


def open_image_folder(folder: Path, images: list[Path], source: Source) -> Records:
    depth = len(folder.parts)
    loose = [image for image in images if len(image.parts) == depth + 1]
    if loose and len(loose) < len(images):
        raise UserError(
            f"{folder} has class folders, and also images that are in none: "
            f"{listing((image.name for image in loose), most=3)}. Move those into a class, or away."
        )
    if loose and source.needs_labels:
        raise UserError(f"{folder} has no labels. Give each class a subfolder, or use a table.")
    records: list[dict[str, Any]] = [
        {"image": image.absolute()} | ({} if loose else {"label": image.parts[depth]}) for image in images
    ]
    return ListedRecords(str(folder), records)
