"""What goes on beside the training loop: the progress bar, the timers and the signals."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Self

from torch import nn

from evenstep.engine.batching.loader import Loader, LocalBatch
from evenstep.engine.distributed.gathering import gather_numbers
from evenstep.engine.distributed.pace import Pace
from evenstep.engine.run_folder.progress import Progress
from evenstep.engine.run_folder.run import RunFolder
from evenstep.lib.signals import catching_signals
from evenstep.lib.terminal import Bar

EVERYONE = "(of every process)"


class Status(NamedTuple):
    """After a step. It is the same on all processes, so that they save and stop together."""

    signal: int
    """One that asks the run to stop, or 0."""
    save_is_due: bool
    """By --save_steps or --save_minutes."""
    timing: dict[str, float]


class Monitor:
    def __init__(self, model: nn.Module, loader: Loader, folder: RunFolder, progress: Progress) -> None:
        self.config, self.loader, self.folder, self.progress = loader.config, loader, folder, progress
        # With --balance speed, the loader gives the faster processes more of each step.
        self.pace = Pace(loader.accelerator, model, loader.planner.overhead, self.config.balance == "speed")
        loader.speeds = self.pace.speeds

    def __enter__(self) -> Self:
        self.to_close, total = ExitStack(), self.loader.split.total_steps(self.config)
        self.caught = self.to_close.enter_context(catching_signals())
        self.bar = self.to_close.enter_context(Bar("Training", total, "step", self.progress.step))
        return self

    def __exit__(self, *error: Any) -> None:
        self.to_close.__exit__(*error)

    def remaining_batches(self) -> Iterator[LocalBatch]:
        """This process's part of each step that is left."""
        progress, loader = self.progress, self.loader
        left = loader.split.batches(self.config, progress.step, progress.position)
        batches = loader.local_batches(() if progress.stopped_early else left, progress.step)
        return self.pace.timed(self.to_close.enter_context(closing(batches)))

    def end_step(self, batch: LocalBatch, values: dict[str, Any]) -> tuple[dict[str, Any], Status]:
        """Read the step's values, in one wait with all else that the host needs from the device."""
        config, backend = self.config, self.loader.backend
        is_time = 0 < config.save_minutes * 60 <= time.monotonic() - self.folder.saved_at
        is_step = config.save_steps is not None and (batch.step + 1) % config.save_steps == 0
        own = {"signal": self.caught.signal, "save": is_time or is_step} | self.pace.measure(batch.tokens)
        table = gather_numbers(backend.accelerator, own.values())  # one sees a signal or the time first
        checks = self.loader.module.fast_paths.unread_checks()
        values = backend.read_all(values | checks | {EVERYONE: table})
        if failed := [message for message in checks if not values.pop(message)]:
            raise RuntimeError(failed[0])
        everyone = dict(zip(own, map(list, zip(*values.pop(EVERYONE)))))
        timing = self.pace.end_step(everyone)
        self.bar.show_step(values["loss"])
        return values, Status(int(max(everyone["signal"])), any(everyone["save"]), timing)
