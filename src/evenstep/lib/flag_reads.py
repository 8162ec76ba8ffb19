"""Which flags a task reads. They key its cache entries, and show when a flag that was set does nothing."""

from collections.abc import Iterable
from typing import Any

from evenstep.config import SHARED_FLAGS, Config


class WatchedConfig(Config):
    """A task's `self.config`. It shares its values with the job's Config, and notes each flag read."""

    def __init__(self, config: Config | None = None, **flags: Any) -> None:
        self.__dict__ = vars(config or Config(**flags))  # `dataclasses.replace` passes the flags

    def __getattribute__(self, name: str) -> Any:
        if name in SHARED_FLAGS:
            object.__getattribute__(self, "read_by_task").add(name)
        elif name == "__dict__":  # `vars(config)` reads them all
            object.__getattribute__(self, name).setdefault("read_by_task", set()).update(SHARED_FLAGS)
        return object.__getattribute__(self, name)


def unread_flags(config: Config, flags: Iterable[str]) -> list[str]:
    """Those of `flags` that were set, and that the task hasn't read."""
    unread = (flag for flag in flags if flag not in config.read_by_task)
    return [flag for flag in unread if getattr(config, flag) != getattr(Config, flag)]
