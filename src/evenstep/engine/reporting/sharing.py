"""The model folder and the report may be published, so they name files without the folders above them."""

import os
from pathlib import Path
from typing import Any

from evenstep.config import PATH_FLAGS


def short(value: Any) -> str:
    path = Path(str(value))
    return path.name if path.is_absolute() else str(value)


def without_folders(flags: dict[str, Any]) -> dict[str, Any]:
    def shown(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        is_path = name in (*PATH_FLAGS, "task", "metrics", "output_dir") or is_file(value)
        return short(value) if is_path and value else value

    return {name: shown(name, value) for name, value in flags.items()}


def is_file(value: Any) -> bool:
    """Whether it is an absolute path, also of a file yet to be written. A slash alone doesn't show that."""
    top = Path(value).parts[:2] if isinstance(value, str | Path) else ()
    return len(top) == 2 and os.path.exists(Path(*top))  # noqa: PTH110 (Path's raises on a long text)


def path_from(folder: Path, target: Path) -> str:
    """A relative path. Where that would spell out the whole absolute one, only the name."""
    folder, target = folder.resolve(), target.resolve()
    is_near = folder.parts[:2] == target.parts[:2]
    return Path(os.path.relpath(target, folder)).as_posix() if is_near else f"./{target.name}"
