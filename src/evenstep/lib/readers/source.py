"""Where the rows of one split come from."""

from collections.abc import Callable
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

    without: tuple[str, ...] = ()
    """The files and folders of the evaluation, which are no part of a training folder or glob."""

    needs_labels: bool = True
    """Whether the file must have a label column."""

    classes: tuple[str, ...] = ()
    """Those of --labels or of a trained model."""

    problem_type: str | None = None
    trained_on: dict[str, Any] = field(default_factory=dict)
    """For an evaluation file: the training file's `Reader.columns`."""

    ignore_columns: tuple[str, ...] = ()
    keeps_lines: bool = False
    """Whether a plain text file is one document, whose rows are its `Line`s."""

    reading: ReadingFlags = field(default_factory=ReadingFlags)

    streaming: bool = False
    """Read a Hub data set as it is needed, with no copy on disk."""

    rows_to_survey: int | None = None
    """How many rows decide what a label column holds. Unset: all."""

    label_separator: str | None = None
    ignore_labels: tuple[str, ...] = ()
    """Labels that count as empty."""

    strict: bool = True
    """Whether to refuse what is probably not meant, such as a summary row."""
    keeps_unlabelled: bool = True
    """Whether an evaluation row without a label is kept, to be predicted."""
    guess_encoding: Callable[[bytes], str] | None = None
    read_label: Callable[[Any], Any] | None = None
    """These two replace the readers' own rules."""

    @property
    def split(self) -> str | None:
        """The split that the user asked for."""
        return self.reading.train_split if self.role == "train" else self.reading.eval_split


class ItemNumber(int):
    """In `_line`: the place of an item in a JSON array, which is not the line that it stands on."""


def locate_row(row: Row) -> str:
    if "_line" not in row:
        return "a row that the task made"
    return f"{row['_file']}, {'row' if isinstance(row['_line'], ItemNumber) else 'line'} {row['_line']}"
