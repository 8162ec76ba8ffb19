"""Making a folder for a run, and keeping two runs out of one."""

from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from evenstep.config import PATH_FLAGS, Config
from evenstep.lib.errors import UserError
from evenstep.lib.stored_runs import is_checkpoint

RESULTS = ("metrics.json", "predictions.jsonl", "predictions.csv", "report.html")
RUN_FILES = ("run.json", "config.yaml", "log.jsonl", "model", "checkpoints", *RESULTS)


def refuse_if_taken(config: Config, *, training: bool) -> None:
    """Called before the slow work, and again once the folder is locked."""
    if not config.output_dir:
        return
    folder = Path(config.output_dir)
    is_run = (folder / "run.json").is_file()
    if is_checkpoint(folder):
        raise UserError(
            f"{folder} is a checkpoint. To go on with its run, give the run's folder as --output_dir. To "
            "start a new run from it, give it as --model."
        )
    others = [f"{name}_predictions.{kind}" for name in config.other_sets for kind in ("jsonl", "csv")]
    found = [name for name in (*RUN_FILES, *others) if (folder / name).exists()]
    sources = [(flag, getattr(config, flag)) for flag in PATH_FLAGS]
    sources += [pair for flags in config.eval_sets.values() for pair in flags.items()]
    for flag in (flag for flag, source in sources if is_among_outputs(source, folder.absolute())):
        raise UserError(f"--{flag} is read from {folder}, so that can't be --output_dir too. Choose another.")
    if found and not (is_run and config.resume):
        advice = "Continue it with --resume, or choose" if is_run and training else "Choose"
        what = "a run" if is_run else "files that would be replaced"
        raise UserError(f"{folder} already holds {what} ({', '.join(found)}). {advice} another --output_dir.")


def is_among_outputs(source: str | None, folder: Path) -> bool:
    """Whether an input is the folder itself, or would be or match what is written there."""
    if not (source and Path(source).is_absolute()):
        return False
    if Path(source).exists():
        return Path(source).resolve() in [(folder / name).resolve() for name in ("", *RUN_FILES)]
    outputs = [folder / name for name in RUN_FILES if "." in name]
    return any(fnmatch(str(path), source) if "**" in source else path.match(source) for path in outputs)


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
