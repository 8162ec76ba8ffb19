"""Making a folder for a run, and keeping two runs out of one."""

from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from evenstep.errors import UserError

RESULTS = ("metrics.json", "predictions.jsonl", "predictions.csv", "report.html")
RUN_FILES = ("config.yaml", "log.jsonl", "model", "checkpoints", *RESULTS)


def refuse_if_taken(output_dir: str | None, advice: str) -> None:
    found = [name for name in RUN_FILES if output_dir and (Path(output_dir) / name).exists()]
    if found:
        raise UserError(f"{output_dir} already holds a run ({', '.join(found)}). {advice}")


def make_folder(output_dir: str | None, name: str) -> Path:
    """Create --output_dir or, without it, a new folder under runs/."""
    try:
        if output_dir:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            return Path(output_dir)
        stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{name}"
        for attempt in count(1):
            folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        return folder
    except OSError as error:
        cause = f"Can't create {error.filename}: {error.strerror}."
        raise UserError(f"{cause} Choose another --output_dir.") from error


def lock(folder: Path) -> FileLock:
    """Held until released or until the process ends, however it ends."""
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=6)  # a killed run's loader workers may hold it for 5 s more
    except Timeout:
        raise UserError(f"Another live run is using {folder}. Stop it, or change --output_dir.") from None
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    return held
