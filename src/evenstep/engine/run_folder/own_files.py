"""Putting a run's results in place of its earlier ones, with no loss of what the user added or edited."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from evenstep.lib import storage
from evenstep.lib.errors import listing, save_failed

logger = logging.getLogger(__name__)

Written = dict[str, int]
"""The checksum of each file that the run wrote, by its path within the folder."""


@contextmanager
def replacing_results(folder: Path, written: Written, *, whole_folders: bool = True) -> Iterator[Path]:
    """Yield an empty folder to write to. Its files then go into `folder`, and `written` is updated.

    With `whole_folders`, a new subfolder replaces all that the run wrote into the old one.
    """
    staged = folder / ".partial-results"
    storage.remove(staged)
    staged.mkdir()
    try:
        yield staged
        install(staged, folder, written, whole_folders)
    except (OSError, SafetensorError) as error:
        raise save_failed(f"the model and the results in {folder}", error) from error
    finally:
        storage.remove(staged)


def install(staged: Path, folder: Path, written: Written, whole_folders: bool) -> None:
    files = filter(Path.is_file, sorted(staged.rglob("*")))
    new = {file.relative_to(staged).as_posix(): storage.checksum(file) for file in files}
    tops = [path.name for path in staged.iterdir()]
    replaced = (name for name in written if whole_folders and name.split("/")[0] in tops)
    stale = [name for name in replaced if name not in new and ".." not in name]
    for path in staged.rglob("*"):
        storage.sync(path)

    def is_edited(name: str) -> bool:
        file = folder / name
        is_known = not file.is_file() or storage.checksum(file) in (written.get(name), new.get(name))
        return not (is_known or is_sealed(file))

    links = [name for name in tops if (folder / name).is_symlink()]  # what they lead to is not in this folder
    edited = [name for name in (*new, *stale) if name.split("/")[0] not in links and is_edited(name)]
    set_aside(folder, links + edited, "they may hold edits of yours, or are links")
    for name in tops:  # a first model appears whole, and a later one file by file, among the user's own
        if not (folder / name).exists():
            (staged / name).rename(folder / name)
    for name in (name for name in new if (staged / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
        del written[name]
    for path in {(folder / name).parent for name in new}:
        storage.sync(path)
    written |= new


def seal(page: Path) -> None:
    """End a page with its own checksum. It is then known as unedited, whenever the run is killed."""
    page.write_bytes((content := page.read_bytes()) + seal_for(content))


def is_sealed(file: Path) -> bool:
    content, size = file.read_bytes() if file.suffix == ".html" else b"", len(seal_for(b""))
    return content[-size:] == seal_for(content[:-size])


def seal_for(content: bytes) -> bytes:
    return f"<!-- {zlib.crc32(content):08x} -->\n".encode()


def set_aside(folder: Path, names: list[str], reason: str) -> None:
    aside = storage.unused_path(folder, "kept-{}")
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(aside / name)
    if names:
        logger.warning(f"Moved to {aside}, since {reason}: {listing(names)}.")
