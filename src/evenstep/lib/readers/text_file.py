"""The lines of a text file, in whatever encoding, compression and line ends it was saved."""

import codecs
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import chardet
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from evenstep.lib.errors import UserError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 32_000_000
SAMPLE_BYTES = 8_000_000
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# What Windows-1252 would show as Ã© or â€, in a file of two encodings.
UTF_8_ACCENT = re.compile(rb"[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80-\x82]|\xf0\x9f")
BOM = "\ufeff"


def format_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def guess_encoding(sample: bytes) -> str:
    """Short files can't tell the old code pages apart, so the commonest one is taken unless it fits badly.

    Any other file is opened as UTF-8, and the first line that isn't is an error.
    """
    guesses = chardet.detect_all(sample, max_bytes=SAMPLE_BYTES, ignore_threshold=True, compat_names=False)
    likely = (
        guess["encoding"] or "" for guess in guesses if guess["confidence"] > guesses[0]["confidence"] / 3
    )
    found = next(
        (name for name in likely if name.startswith(("utf-8", "utf-16", "utf-32", "cp1252"))), "utf-8"
    )
    return "utf-8" if found == "cp1252" and UTF_8_ACCENT.search(sample) else found


class Lines:
    """Iterates over lines with their ends. Only CR and LF end a line."""

    def __init__(
        self, path: Path, encoding: str | None = None, guess: Callable[[bytes], str] = guess_encoding
    ) -> None:
        self.name, self.number = str(path), 0  # of the last line given
        compression = "infer" if path.suffix.lower() in COMPRESSED_SUFFIXES else None
        opener = partial(OpenFile, LocalFileSystem(), str(path.absolute()), compression=compression)
        with self._errors():
            with opener("rb") as file:
                sample = file.read(SAMPLE_BYTES)
            if not encoding or sample.startswith(BYTE_ORDER_MARKS):
                encoding = guess(sample)
                if not encoding.replace("_", "-").startswith("utf-8"):
                    logger.info(f"{self.name} is read as {encoding}. If it isn't, give its --encoding.")
            self._opened = opener("rt", encoding=encoding, newline="")
            self._file = self._opened.open()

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
        offset, self.number = position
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
            raise UserError(
                f"{self.name}, line {line}: this is not text in {error.encoding.upper()}. Save the whole "
                "file as UTF-8, or give its --encoding, such as cp1250 or cp1251. If it is compressed, end "
                "its name in .gz, .bz2 or .xz."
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
