"""CoNLL files: a word on each line, its tag last, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator

from evenstep.lib.errors import UserError
from evenstep.lib.readers.records import LineRecords
from evenstep.lib.readers.text_file import MAX_ROW_CHARACTERS, Lines, too_long

_CONLL_U = ["id", "words", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT = re.compile(r"# ?[\w.-]+ ?= |# (newdoc|newpar|id )")
_HEADER = re.compile(r"(words?|tokens?)\s(.*\s)?(ner_)?(tags?|labels?|ner)\s*", re.IGNORECASE)


class Conll(LineRecords):
    """A record is a sentence, as one list per column."""

    def __init__(self, lines: Lines) -> None:
        self.name, self.lines = lines.name, lines
        filled = [line for line in lines.peek() if line.strip()]
        head = [_cells(line) for line in filled if not line.startswith(("#", "-DOCSTART-"))]
        self.width = Counter(map(len, head)).most_common(1)[0][0] if head else 1
        self.is_numbered = self.width > 2 and all(re.fullmatch(r"\d+([.-]\d+)?", cells[0]) for cells in head)
        if self.is_numbered and self.width == len(_CONLL_U):
            self.columns = _CONLL_U
        else:
            names = ["id", "words"] if self.is_numbered else ["words"]
            self.columns = [*names, *map(str, range(len(names), self.width - 1)), "tags"][: self.width]

    def __iter__(self) -> Iterator[tuple[int, list[list[str]]]]:
        sentence: list[list[str]] = []
        start = size = 0
        for line in self.lines:
            number = self.lines.number
            if not line.strip() or line.startswith("-DOCSTART-"):
                if sentence:
                    yield start, [list(column) for column in zip(*sentence)]
                sentence, size = [], 0
                continue
            cells = _cells(line)
            if not sentence:
                is_comment = line.startswith("# ") and (len(cells) != self.width or _COMMENT.match(line))
                if is_comment or (number == 1 and _HEADER.fullmatch(line)):
                    continue
                start = number
            if len(cells) != self.width:
                raise UserError(
                    f"{self.name}, line {number}: {len(cells)} column(s), where the other lines have "
                    f"{self.width}. Each word needs its tag; if this isn't CoNLL, set --data_format."
                )
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_long(self.name, start)
            # CoNLL-U numbers a contraction 1-2, and then lists its words.
            if not self.is_numbered or cells[0].isdecimal():
                sentence.append(cells)
        if sentence:
            yield start, [list(column) for column in zip(*sentence)]


def _cells(line: str) -> list[str]:
    cells = line.rstrip("\r\n").split("\t" if "\t" in line.strip() else " ")
    return [stripped for cell in cells if (stripped := cell.strip(" \t"))]
