"""The lines of a text file, in whatever encoding, compression and line ends it was saved."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evenstep.errors import UserError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 32_000_000
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has an accent here and there. A run of them, or a sign inside a word, is another encoding.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4}|[a-z][\x80-\x9f³¹¿±¶¼ŽŠ‚„‡ˆ‰ƒ][a-z]|[^\x00-\x7f\xa0…“”‘’«»–—•]{5}|\ufffd"
)


def format_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


class Lines:
    """Iterates over lines with their ends. Only CR and LF end a line."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.name = str(path)
        self.number = 0
        """Of the last line given."""
        self._warned = False
        with self._errors():
            binary = _open(path)
            try:
                self._encoding = self._stated_encoding(binary.read(4096), encoding)
                binary.seek(0)
            except Exception:
                binary.close()
                raise
        # While the encoding is open, the first line that isn't ASCII settles it.
        self._file = io.TextIOWrapper(binary, self._encoding or "utf-8", "surrogateescape", newline="")

    def __iter__(self) -> Iterator[str]:
        # Iterating over the file itself would turn tell() off and put no limit on a line.
        readline = self._file.readline
        with self._errors():
            while line := readline(MAX_ROW_CHARACTERS + 1):
                self.number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_long(self.name, self.number)
                yield line if line.isascii() else self._decoded(line)

    def read(self, characters: int) -> str:
        """The next text, however long its lines are."""
        with self._errors():
            parts = self._file.read(characters).split("\n")
        for index, part in enumerate(parts):
            self.number += 1
            parts[index] = part if part.isascii() else self._decoded(part)
        return "\n".join(parts)

    def first_character(self) -> str:
        start = self.position()
        with self._errors():
            text = self._file.read(4096)
        self.seek(start)
        return text.lstrip("\ufeff \t\r\n")[:1]

    def peek(self, lines: int = 1000, characters: int = 1_000_000) -> list[str]:
        """The next lines, which will be given again."""
        start, found = self.position(), []
        for line in self:
            found.append(line)
            characters -= len(line)
            if len(found) == lines or characters <= 0:
                break
        self.seek(start)
        return found

    def position(self) -> list[Any]:
        # tell() gives an opaque number that may not fit in 64 bits.
        return [str(self._file.tell()), self.number, self._encoding]

    def seek(self, position: list[Any]) -> None:
        offset, self.number, self._encoding = position
        with self._errors():
            self._file.seek(int(offset))

    def close(self) -> None:
        self._file.close()

    def _stated_encoding(self, head: bytes, flag: str | None) -> str | None:
        marked = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)
        if marked:
            return marked
        if flag:
            try:
                b" ".decode(flag, "replace")
            except LookupError:
                raise UserError(f"--encoding {flag} is not an encoding that Python knows.") from None
            return flag
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 20, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(head) // 100 and re.search(rb"[\x01-\x08]", head):
            raise UserError(
                f"{self.name} is not a text file. Save it as CSV, JSON Lines, Parquet or .xlsx; "
                "if it is text, give its --encoding."
            )
        return None

    def _decoded(self, line: str) -> str:
        undecoded = _UNDECODED.search(line)
        if self._encoding is None:
            self._encoding = "windows" if undecoded else "utf-8"
        if self._encoding == "windows":
            line = line.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
            if not undecoded or _NOT_WESTERN.search(line):
                raise self._wrong_encoding("the file is neither UTF-8 nor Windows-1252")
            if not self._warned:
                self._warned = True
                logger.info(
                    f"{self.name} is not UTF-8, so it is read as Windows-1252; --encoding overrides that."
                )
        elif undecoded:
            raise self._wrong_encoding(f"this line is not {self._encoding}")
        # Files that were joined keep their byte-order marks.
        return line.removeprefix("\ufeff")

    def _wrong_encoding(self, cause: str) -> UserError:
        return UserError(
            f"{self.name}, line {self.number}: {cause}. Save it as UTF-8, or give its --encoding."
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise UserError(f"{self.name} can't be decoded ({error}). Give its --encoding.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self.name} can't be read: {error}") from None


def too_long(file: str, line: int) -> UserError:
    return UserError(
        f"{file}, line {line}: a row may have at most {MAX_ROW_CHARACTERS:,} characters. Split it."
    )


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if magic.startswith(b"\xfd7zXZ") else path.open("rb")
