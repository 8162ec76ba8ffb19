"""Messages and the progress bar: once, from the main process, and with users' text kept as text."""

import logging
import os
import sys
import time
import warnings
from collections import deque
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from evenstep.lib.errors import printable
from evenstep.lib.process import error_stream, is_first

logger = logging.getLogger("evenstep")

console = Console(
    markup=False, highlight=False, emoji=False, force_jupyter=False, force_terminal=sys.stdout.isatty()
)

SECONDS_BETWEEN_PLAIN_LINES = 10


class Messages(logging.Handler):
    def __init__(self, is_main: bool) -> None:
        super().__init__()
        self.is_main = is_main

    def emit(self, record: logging.LogRecord) -> None:
        if not (self.is_main or getattr(record, "from_any_process", False)):
            return
        text, warns = printable(record.getMessage()), record.levelno >= logging.WARNING
        text = f"Warning: {text}" if warns else text
        if warns and not console.is_terminal:
            print(text, file=error_stream(), flush=True)
        else:  # through the console, which keeps it clear of the bar
            console.print(text, style="yellow" if warns else None, soft_wrap=not console.is_terminal)


def show_messages(is_main: bool | None = None) -> None:
    """Ours from the main process only, and the libraries' without those that say nothing of this run."""
    is_main = is_first() if is_main is None else is_main
    logger.handlers, logger.propagate = [Messages(is_main)], False
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", ".*(find_unused_parameters=True|`broadcast_buffers` is deprecated)")
    # A skipped step and a resume both step the scheduler without the optimizer, on purpose.
    warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step\(\)`")
    if not is_main:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        for library in ("transformers", "datasets", "huggingface_hub", "accelerate"):
            logging.getLogger(library).setLevel(logging.ERROR)
            os.environ[f"{library.upper()}_VERBOSITY"] = "error"


def is_shown() -> bool:
    return any(isinstance(handler, Messages) and handler.is_main for handler in logger.handlers)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.3g}"


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in metrics.items() if isinstance(value, float))


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class CellProgress(Progress):
    """One output of a notebook's cell, redrawn in place. rich's own way would need ipywidgets."""

    handle: Any = None

    def start(self) -> None:
        self.handle = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def refresh(self) -> None:
        self.handle.update(self.make_tasks_table(self.tasks))

    def stop(self) -> None:
        self.handle.update({"text/plain": ""}, raw=True)


class Bar:
    """A bar on a terminal or in a notebook, and a plain line now and then anywhere else."""

    live: Progress | None = None  # a terminal holds one; an evaluation's bar goes under training's

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self.recent = deque([(time.monotonic(), done)], maxlen=50)
        self.shown_at = time.monotonic()
        self.kind = Progress if console.is_terminal else CellProgress if Console().is_jupyter else None
        self.owns_live = Bar.live is None and is_shown()

    def __enter__(self) -> Self:
        if self.kind and self.owns_live:
            columns = TextColumn("{task.description:<10}"), BarColumn(16), TextColumn("{task.fields[status]}")
            # No thread to refresh it, since loader workers are forked while it is up.
            Bar.live = self.kind(*columns, console=console, auto_refresh=False, transient=True)
            Bar.live.start()
        if Bar.live:
            self.row = Bar.live.add_task(self.label, total=self.total, completed=self.done, status="")
        return self

    def __exit__(self, *error: object) -> None:
        if Bar.live:
            Bar.live.remove_task(self.row)
        if Bar.live and self.owns_live:
            Bar.live.stop()
            Bar.live = None

    def show_step(self, loss: float) -> None:
        self.advance(1, f"loss {number(loss)}", always=len(self.recent) == 1 or self.done + 1 == self.total)

    def advance(self, amount: int, note: str = "", *, always: bool = False) -> None:
        now, self.done = time.monotonic(), self.done + amount
        self.recent.append((now, self.done))
        if not always and now - self.shown_at < (0.1 if Bar.live else SECONDS_BETWEEN_PLAIN_LINES):
            return
        self.shown_at, (then, done_then) = now, self.recent[0]
        rate = (self.done - done_then) / max(now - then, 1e-9)
        status = [
            f"{self.done:,}" + (f"/{self.total:,}" if self.total else ""),
            note,
            f"{rate:.1f} {self.unit}s/s" if rate >= 1 else f"{1 / rate:.1f} s/{self.unit}",
            f"{clock((self.total - self.done) / rate)} left" if self.total else "",
        ]
        text = "  ".join(part for part in status if part)
        if Bar.live:
            Bar.live.update(self.row, completed=self.done, status=text, refresh=True)
        else:
            logger.info(f"{self.label} {text}")
