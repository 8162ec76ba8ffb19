"""Folders of images, with a subfolder for each class."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.files import entries
from evenstep.lib.readers.records import ListedRecords, Records
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.values import image_suffixes

logger = logging.getLogger(__name__)

NO_IMAGES = re.compile(r"\.(txt|md|[ct]sv|jsonl?|xml|ya?ml|html?|py|ipynb|log|db|ini|zip|xmp|aae|url)")
SPLIT_NAME = re.compile(r"(?i)(train|test|val|valid|validation|holdout)(ing)?[\W_]?(set|data|images|\d*)")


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
    unread = [file.relative_to(folder) for file in files if not is_image(file)]
    if source.strict:
        refuse_unread_images(folder, unread)
        refuse_splits_as_classes(folder, images, source)
    if unread:
        logger.warning(f"{folder}: skipped {len(unread):,} file(s) that are no images: {listing(unread, 3)}.")
    records: list[dict[str, Any]] = [
        {"image": image.absolute()} | ({} if loose else {"label": image.parts[depth]}) for image in images
    ]
    return ListedRecords(str(folder), records)


def refuse_unread_images(folder: Path, unread: list[Path]) -> None:
    """A file in a class's folder may be a picture, unless its suffix says that it is none."""
    if lost := [
        file for file in unread if len(file.parts) > 1 and not NO_IMAGES.fullmatch(file.suffix.lower())
    ]:
        raise UserError(
            f"{folder} has {len(lost):,} file(s) that Pillow doesn't open: {listing(lost, 3)}. Convert "
            "them to PNG or JPEG or, if they are no images, move them away."
        )


def refuse_splits_as_classes(folder: Path, images: list[Path], source: Source) -> None:
    """Subfolders may be the parts of a data set, with the classes one level down."""
    paths = {image.relative_to(folder).parent.parts[:2] for image in images} - {()}
    outer, inner = {path[0] for path in paths}, Counter(path[1] for path in paths if len(path) > 1)
    shared = sorted(name for name, count in inner.items() if count > 1) if len(inner) > 1 else []
    are_splits = len(outer) > 1 and all(map(SPLIT_NAME.fullmatch, outer))
    if (shared or are_splits) and not outer <= set(source.classes):
        holding = f", and {listing(shared, 3)} in them the classes" if shared else ""
        raise UserError(
            f"{folder}: {listing(sorted(outer), 4)} may be splits{holding}. Pick one with "
            f"--{source.role}_split or, if they are the classes, list them with --labels."
        )
