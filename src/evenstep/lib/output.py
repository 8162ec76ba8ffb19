"""Printing that can't fail. A closed terminal or pipe must not end a run before it has saved."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

outputs: list["Output"] = []


class Output:
    """Stands for stdout or stderr, and drops what nobody can read any more."""

    has_lost_pipe = False

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        if isinstance(stream, io.TextIOWrapper):  # piped on Windows, it can't encode most scripts
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self.unless_closed():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self.unless_closed():
            self.stream.flush()

    @contextmanager
    def unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.has_lost_pipe = error.errno == errno.EPIPE  # a terminal sends SIGHUP, if the run is to stop
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    stdout, stderr = Output(sys.stdout), Output(sys.stderr)
    outputs.extend([stdout, stderr])
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        del outputs[-2:]


def is_pipe_closed() -> bool:
    return any(output.has_lost_pipe for output in outputs)
