"""The ways in which a run ends early without a traceback, and the wording of messages."""

import re
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix; the exit status is 2."""


class Stopped(Exception):
    """The run stopped itself, on a signal or a fault that isn't in its input."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def save_failed(what: str, error: Exception) -> Stopped:
    return Stopped(
        f"Error: saving {what} failed: {error}. The last checkpoint is intact: "
        "fix the cause, such as a full disk, and run again with --resume."
    )


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED", "_STATUS_ALLOC_FAILED")
    by_name = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
    return by_name or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


def printable(text: str) -> str:
    """Messages quote users' data, whose control characters must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def listing(names: Iterable[object], most: int = 20) -> str:
    """`a`, `b` and `c`, for messages."""
    shown = [f"`{str(name)[:60]}`" for name in names]
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def describe_rows(data: dict | None) -> str:
    """A split, from its fingerprint."""
    return f"{data['rows']:,} rows with digest {data['digest'][:8]}" if data else "none"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
