"""Where the rows of one split come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from evenstep.config import ReadingFlags

Row = dict[str, Any]
"""The task's columns by key. A row read from a file also has `_file` and `_line`, for messages."""


@dataclass(frozen=True)
class Source:
    path: str
    """A file, a folder, a glob or the name of a Hub data set."""

    role: Literal["train", "eval"] = "train"
    targets: str | None = None
    """A file whose line n is the label of line n of `path`."""

    chosen: dict[str, str] = field(default_factory=dict)
    """The column flags that are set, such as {"text_column": "review.body"}."""

    hints: frozenset[str] = frozenset()
    """Those of `chosen` that were meant for another file, and may be missing from this one."""

    needs_labels: bool = True
    classes: tuple[str, ...] = ()
    """Those of a trained model. A column that doesn't hold them is not guessed to be the label."""

    reading: ReadingFlags = field(default_factory=ReadingFlags)

    streaming: bool = False
    """Read a Hub data set as it is needed, with no copy on disk."""

    label_separator: str | None = None
    """A label that holds this stays a string, so that `1,2` isn't taken for a number."""

    ignore_labels: tuple[str, ...] = ()
    """Labels that count as empty."""

    @property
    def split(self) -> str | None:
        """The split that the user asked for."""
        return self.reading.train_split if self.role == "train" else self.reading.eval_split


def locate_row(row: Row) -> str:
    return f"{row['_file']}, line {row['_line']}" if "_line" in row else "a row that the task made"
