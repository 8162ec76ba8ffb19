"""The run folder: its files, its format version, and who may write to it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from evenstep.errors import UserError

FORMAT = 1
"""Of the run folder, its checkpoints and its model notes. Raise it only together with a migration."""

RESULTS = ("metrics.json", "predictions.jsonl", "report.html")
RUN_FILES = ("config.yaml", "log.jsonl", "model", "checkpoints", *RESULTS)
MODEL_NOTES = "evenstep.json"


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8-sig")) or {}
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path given to --config.") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `flag: value`.")
    return values


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file of ours. Raises ValueError if it is damaged."""
    content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path.name} has no format version")
    if content["format"] > FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this evenstep reads formats up to {FORMAT}. "
            "Upgrade evenstep to open it."
        )
    return content


def read_if_there(path: Path) -> dict[str, Any]:
    try:
        return read_versioned(path) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def read_run_config(folder: Path) -> dict[str, Any]:
    """The flags of the run in `folder`; empty if it holds none."""
    if not (folder / "config.yaml").is_file() or not read_if_there(folder / "run.json"):
        return {}
    return read_yaml(folder / "config.yaml")


def model_source(model: str) -> str:
    """What to load for --model: a run folder stands for its model/."""
    folder = Path(model)
    if not (folder / "run.json").is_file():
        return model
    if not (folder / "model").is_dir():
        raise UserError(
            f"The run in {folder} has no model yet. Finish it: train.py --resume --output_dir {folder}"
        )
    return str(folder / "model")


def read_model_notes(model: str | None) -> dict[str, Any]:
    """What evenstep saved beside a model's weights; empty for any other model."""
    return read_if_there(Path(model_source(model)) / MODEL_NOTES) if model else {}


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    with written_aside(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder to. It takes `path`'s place only once it is whole."""
    partial = partial_path(path)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def partial_path(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


def publish(partial: Path, path: Path) -> None:
    for written in (*partial.rglob("*"), partial):
        sync(written)
    if path.is_dir():
        discard(path)
    partial.replace(path)
    sync(path.parent)


def discard(folder: Path) -> None:
    """Delete a folder so that half of it is never seen under its name."""
    doomed = folder.with_name(f".partial-old-{folder.name}")
    remove(doomed)
    remove(folder.rename(doomed))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    try:
        handle = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows can't open a folder
        return
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # Drive and some network mounts can't sync a folder
            raise
    finally:
        os.close(handle)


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
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return folder
    except OSError as error:
        raise UserError(
            f"Can't create {error.filename}: {error.strerror}. Choose another --output_dir."
        ) from error


def lock(folder: Path) -> FileLock:
    """Held until released or until the process ends, however it ends."""
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=6)  # a killed run's loader workers may hold it for 5 s more
    except Timeout:
        raise UserError(
            f"Another live run is using {folder}. Stop it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    return held
