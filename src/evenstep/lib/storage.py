"""Files that are whole or absent, the version of our formats, and finding a stored run or model."""

import hashlib
import json
import os
import re
import shlex
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from evenstep.lib.errors import UserError

FORMAT = 2
"""Of the run folder, its checkpoints and its model notes. Raise it only together with a migration."""

MODEL_NOTES = "evenstep.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer*", "*vocab*", "merges.txt", "*_tokens*.json", "*.model", "*.spm")
BESIDE_WEIGHTS = ("config.json", "*processor_config.json", "*.py", "*.jinja", *TOKENIZER_FILES)
REPLACE_IT = "Fetch it again. If a run wrote it, delete it, and --resume of that run writes it again."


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


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in found if name), reverse=True)


def model_source(model: str) -> str:
    """What to load for --model: a run folder stands for its model/."""
    folder = Path(model)
    if not (folder / "run.json").is_file():
        return model
    if not (folder / "model").is_dir():
        raise UserError(f"{folder} has no model. To write it: {resume_command(folder)}")
    return str(folder / "model")


def resume_command(folder: Path) -> str:
    return shlex.join(["train.py", "--resume", "--output_dir", str(folder)])


def model_checksums(source: str, *, weights: bool) -> dict[str, int]:
    """Of the files that a model is loaded from. One from the Hub has none: its commit stands for them."""
    patterns = (*BESIDE_WEIGHTS, *WEIGHTS) if weights else BESIDE_WEIGHTS
    files = {file for pattern in patterns for file in Path(source).glob(pattern) if file.is_file()}
    return {file.name: checksum(file) for file in sorted(files)}


def refuse_damaged_model(source: str) -> None:
    """For a model that failed to load, since the libraries' errors don't say in which file."""
    from safetensors import SafetensorError, safe_open

    for file in sorted(filter(Path.is_file, Path(source).glob("*"))):
        try:
            if file.stat().st_size < 200 and file.read_bytes().startswith(b"version https://git-lfs"):
                raise UserError(f"{file} is only a Git LFS pointer. Fetch its content: git lfs pull")
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                safe_open(file, "np")
        except (ValueError, SafetensorError) as error:
            raise UserError(f"{file} is damaged ({error}). {REPLACE_IT}") from error


def model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a model folder or of a model on the Hub, if it has one."""
    if Path(model).exists():
        return file if (file := Path(model_source(model)) / name).is_file() else None
    from evenstep.lib import hub  # only now, since huggingface_hub is slow to import

    with suppress(hub.NoSuchModel):  # loading it says so, and to a task of your own it may mean something
        return next(iter(hub.look_up(model, revision).fetch(name)), None)
    return None


def read_model_notes(model: str | None, revision: str | None = None) -> dict[str, Any]:
    """What evenstep saved beside a model's weights; empty for any other model."""
    file = model_file(model, MODEL_NOTES, revision) if model else None
    try:
        return read_versioned(file) if file else {}
    except ValueError as error:
        raise UserError(f"{file} is damaged ({error}). {REPLACE_IT}") from error


def as_json(content: Any) -> Any:
    """As it would be read back."""
    return json.loads(json.dumps(content, default=str))


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    with written_aside(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name may be no UTF-8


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
    """Delete a folder so that half of it is never seen under its name.

    Drive keeps deleted files in its trash, where they still take room, unless they were emptied first.
    """
    doomed = folder.with_name(f".partial-old-{folder.name}")
    remove(doomed)
    folder.rename(doomed)
    for file in doomed.iterdir() if not doomed.is_symlink() else ():
        if not file.is_symlink() and file.stat().st_nlink == 1:  # a linked copy would be emptied too
            with suppress(OSError):
                os.truncate(file, 0)
    remove(doomed)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    is_folder = path.is_dir()
    # Windows syncs only a file that is open for writing. It can't sync a folder, and nor can Drive.
    with suppress(OSError if is_folder else PermissionError):
        handle = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def as_file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text)[:60].strip("-._")


def unused_path(folder: Path, pattern: str) -> Path:
    """The first name that is free, with a number in place of the pattern's `{}`."""
    return next(path for number in count(1) if not (path := folder / pattern.format(number)).exists())


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def changed_names(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Of two sets of checksums."""
    return [name for name in before | now if before.get(name) != now.get(name)]


def stamp(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does, and is quicker than reading it."""
    status = path.stat() if path.exists() else None
    return status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digest(*values: Any) -> str:
    """Depends on the values alone, and not on the machine or on Python's version."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=plain_content).encode()).hexdigest()[:32]


def plain_content(value: Any) -> Any:
    """For a digest: what stands for a value that JSON has no form for."""
    if isinstance(value, Path):
        return plain_content(value.read_bytes()) if value.is_file() else value.name
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if hasattr(value, "tobytes"):  # arrays and images
        return plain_content(value.tobytes())
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value) if isinstance(value, set | frozenset) else getattr(value, "__dict__", repr(value))
