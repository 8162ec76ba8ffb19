"""Files with one text on each line."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.readers.records import LineRecords, Records
from evenstep.lib.readers.text_file import Lines
from evenstep.lib.readers.values import Line

logger = logging.getLogger(__name__)

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


class PlainText(LineRecords):
    def __init__(self, lines: Lines) -> None:
        self.name, self.lines, self.blank = lines.name, lines, 0
        self.columns = ["text"]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for line in self.lines:
            if line.strip():
                yield self.lines.number, [line.rstrip("\r\n")]
            else:
                self.blank += 1
        if self.blank:
            logger.info(f"{self.name}: skipped {self.blank:,} blank line(s).")

    def sample(self) -> list[Any]:
        return [[line] for line in self.lines.peek() if line.strip()]

    def position(self) -> list[Any]:
        return [self.lines.position(), self.blank]

    def seek(self, position: list[Any]) -> None:
        self.lines.seek(position[0])
        self.blank = position[1]


class WholeText(PlainText):
    """A file as one document. Every line is a record, blank or not, and an empty one follows the last."""

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for line in self.lines:
            text = line.rstrip("\r\n")
            yield self.lines.number, [Line(text if text == line else f"{text}\n")]
        yield self.lines.number + 1, [Line()]


class FastText(PlainText):
    """fastText's lines, whose labels are the words that begin with `__label__`."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.columns = ["text", "label"]

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        return ((number, self.cells(line)) for number, (line,) in super().__iter__())

    def sample(self) -> list[Any]:
        return [self.cells(line) for (line,) in super().sample()]

    @staticmethod
    def cells(line: str) -> list[Any]:
        labels = FASTTEXT_LABEL.findall(line)
        return [FASTTEXT_LABEL.sub("", line).strip(), labels if len(labels) > 1 else "".join(labels)]


class AlignedText(Records):
    """Line n of `targets` is the label of line n of `texts`."""

    def __init__(self, texts: Lines, targets: Lines) -> None:
        self.name, self.files = texts.name, (texts, targets)
        self.columns = ["text", "label"]

    def check_lengths(self) -> None:
        """Before any row is used, because one lost line gives every later row the wrong label."""
        start = self.position()
        last_text, counts = [], []
        for lines in self.files:
            last_text.append(max((lines.number for line in lines if line.strip()), default=0))
            counts.append(lines.number)
        if counts[0] != counts[1] and last_text[0] != last_text[1]:
            raise UserError(
                f"{self.name} has {counts[0]:,} lines but {self.files[1].name} has {counts[1]:,}. "
                "Line-aligned files need the same number."
            )
        self.seek(start)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for text, target in zip(*self.files):
            if text.strip() or target.strip():
                yield self.files[0].number, [text.rstrip("\r\n"), target.rstrip("\r\n")]

    def position(self) -> list[Any]:
        return [lines.position() for lines in self.files]

    def seek(self, position: list[Any]) -> None:
        for lines, place in zip(self.files, position):
            lines.seek(place)

    def close(self) -> None:
        for lines in self.files:
            lines.close()
