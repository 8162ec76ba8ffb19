"""What asks a run to save and stop: Ctrl-C, SIGTERM, SIGUSR1, and a closed terminal or pipe.

Printing to a closed one must not fail. Otherwise the run would end before it has saved.
"""

import errno
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, TextIO

import psutil

logger = logging.getLogger(__name__)

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]

requests: list["StopRequest"] = []
"""The running loop's, for other threads. Only the main thread can install a handler."""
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


def obey_only_parent(worker: int) -> None:
    """For a loader worker. Launchers signal every descendant, and a dead worker would fail the last save."""

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=wait, daemon=True).start()


@dataclass
class StopRequest:
    received: int = 0
    when: float = 0.0

    @property
    def signal(self) -> int:
        return self.received or (getattr(signal, "SIGPIPE", signal.SIGTERM) if is_pipe_closed() else 0)

    def note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self.when = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.when > 5:
            raise KeyboardInterrupt


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """Only note a signal: the processes agree on it at the end of a step. A later Ctrl-C ends at once."""
    request = StopRequest()
    if not in_main_thread() and signal.getsignal(signal.SIGTERM) is not relay:
        logger.warning("In this thread, Ctrl-C and SIGTERM can't save. --save_minutes limits what they lose.")
    before = {number: signal.signal(number, request.note) for number in heeded() if in_main_thread()}
    requests.append(request)
    yield request
    # After an error they stay caught. Otherwise the launcher's SIGTERM could end the process that reports it.
    requests.remove(request)
    for number, handler in before.items():
        signal.signal(number, handler)


def heeded() -> list[signal.Signals]:
    """Under nohup, a closed terminal is not to stop the run."""
    return [one for one in STOP_SIGNALS if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]


@contextmanager
def restoring_signals() -> Iterator[Callable[[], None]]:
    """Put the handlers back at the end, also after an error. Yields a function that does so earlier."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def restore() -> None:
        for number, handler in handlers.items():
            with suppress(ValueError, TypeError):
                signal.signal(number, handler)

    try:
        yield restore
    finally:
        restore()


def relay(number: int, frame: object) -> None:
    try:
        requests[-1].note(number, frame)
    except (IndexError, KeyboardInterrupt):  # no loop is running, or it is not to be waited for
        os._exit(128 + number)


def end_with_peers() -> None:
    """For a pool's worker, which would wait for ever for a dead one.

    The pool's SIGTERM only asks it to save, and may never come: a pool can miss its last worker's death.
    """
    own = psutil.Process()

    def is_at_work(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.cmdline()[-1:] == own.cmdline()[-1:]  # --multiprocessing-fork; a zombie has none
        return False

    def watch(peers: list[psutil.Process]) -> None:
        while all(map(is_at_work, peers)):
            time.sleep(0.5)
        if threading.main_thread().is_alive():  # otherwise the pool is shutting down in good order
            os._exit(1)

    peers = list(filter(is_at_work, psutil.Process(own.ppid()).children()))
    threading.Thread(target=watch, args=[peers], daemon=True).start()


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# The TPU launcher's processes import train.py in their main thread, and then call `main` in another.
if multiprocessing.parent_process() and "torch_xla._internal.pjrt" in sys.modules and in_main_thread():
    for stop in heeded():
        signal.signal(stop, relay)
    end_with_peers()
