"""The lines of a text file, in whatever encoding, compression and line ends it was saved."""

import logging
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from evenstep.errors import UserError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 32_000_000
SAMPLE_BYTES = 8_000_000
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
# Given every encoding to choose from, the library often takes Windows-1252 for one of its neighbours.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
MAX_ODDNESS = 0.5  # at the library's 0.2, it refuses Windows-1252 that is rich in accents or curly quotes
BOM = "\ufeff"


def format_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


class Lines:
    """Iterates over lines with their ends. Only CR and LF end a line."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.name, self.number = str(path), 0  # of the last line given
        compression = "infer" if path.suffix.lower() in COMPRESSED_SUFFIXES else None
        opener = partial(OpenFile, LocalFileSystem(), str(path.absolute()), compression=compression)
        with self._errors():
            with opener("rb") as file:
                encoding = self._choose_encoding(file.read(SAMPLE_BYTES), encoding)
            self._opened = opener("rt", encoding=encoding, newline="")
            self._file = self._opened.open()

    def _choose_encoding(self, sample: bytes, flag: str | None) -> str:
        """A byte-order mark wins over --encoding, which wins over the library's guess."""
        end = len(sample)
        while len(sample) == SAMPLE_BYTES and not sample[max(end - 2, 0) : end].isascii():
            end -= 4  # two ASCII bytes at a multiple of 4 end a character in all of ENCODINGS
        fitting = charset_normalizer.from_bytes(sample[:end], cp_isolation=ENCODINGS, threshold=MAX_ODDNESS)
        found = min(fitting, key=lambda match: match.encoding != "utf_8", default=None)  # else the likeliest
        if flag and not (found and found.bom):
            return flag
        if found is None:
            raise UserError(
                f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or give its "
                "--encoding. If it is compressed, end its name in .gz, .bz2 or .xz."
            )
        if found.encoding != "utf_8":
            level = logging.INFO if found.bom else logging.WARNING
            logger.log(level, f"{self.name} is read as {found.encoding}. If it isn't, give its --encoding.")
        return found.encoding

    def __iter__(self) -> Iterator[str]:
        # Iterating over the file itself would turn tell() off and put no limit on a line.
        readline = self._file.readline
        with self._errors():
            while line := readline(MAX_ROW_CHARACTERS + 1):
                self.number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_long(self.name, self.number)
                yield line.removeprefix(BOM)  # on any line, since files that were joined keep their marks

    def read(self, characters: int) -> str:
        """The next text, however long its lines are."""
        with self._errors():
            return self._file.read(characters).removeprefix(BOM).replace("\n" + BOM, "\n")

    def first_character(self) -> str:
        start, text = self.position(), self.read(4096)
        self.seek(start)
        return text.lstrip()[:1]

    def peek(self, lines: int = 1000, characters: int = 1_000_000) -> list[str]:
        """The next lines, which will be given again."""
        start, found = self.position(), []
        try:
            for line in self:
                found.append(line)
                characters -= len(line)
                if len(found) == lines or characters <= 0:
                    break
        finally:
            self.seek(start)
        return found

    def position(self) -> list[Any]:
        return [str(self._file.tell()), self.number]  # tell() gives an opaque number that may exceed 64 bits

    def seek(self, position: list[Any]) -> None:
        offset, self.number = position[:2]  # version 0.1 also stored the encoding
        with self._errors():
            self._file.seek(int(offset))

    def close(self) -> None:
        self._opened.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            line = self.number + 1 + error.object.count(b"\n", 0, error.start)
            advice = "Save it as UTF-8, or give its --encoding."
            raise UserError(
                f"{self.name}, near line {line}: this is not {error.encoding}. {advice}"
            ) from None
        except (LookupError, UnicodeError) as error:
            raise UserError(f"{self.name} can't be decoded: {error}. Check --encoding.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self.name} can't be read: {error}") from None


class RowTooLong(UserError):
    pass


def too_long(file: str, line: int) -> UserError:
    limit = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
    return RowTooLong(f"{file}, line {line}: {limit}. Split it.")
