"""How fast each process computes, apart from the time that it waits for the others."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

Item = TypeVar("Item")
logger = logging.getLogger(__name__)

SMOOTHING = 0.3
STEPS_TO_JUDGE = 10
TOO_MUCH_WAITING = 0.2


class ComputeClock:
    """From a step's start until its last gradient is ready. The wait for the all-reduce comes after that."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        self.began: Any = None
        self.ended: Any = None
        self.runs = False
        if isinstance(model, DistributedDataParallel):
            try:
                model.register_comm_hook(None, self._reduce)
                self.runs = True
            except RuntimeError:  # DDP takes only one
                logger.warning("DDP has another communication hook, so speeds aren't measured or balanced.")

    def start(self) -> None:
        if self.runs:
            self.began, self.ended = self._now(), None

    def seconds(self) -> float:
        """0 where it isn't measured."""
        if self.ended is None:
            return 0.0
        if self.device.type == "cpu":
            return self.ended - self.began
        self.ended.synchronize()
        return self.began.elapsed_time(self.ended) / 1000

    def _reduce(self, state: None, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        if bucket.is_last():
            self.ended = self._now()
        return allreduce_hook(None, bucket)  # type: ignore[arg-type]

    def _now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)  # the host runs ahead of a GPU
        event.record()
        return event


class Pace:
    """Every process is told the same timings, so all arrive at the same speeds, and plan alike."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, overhead: float, balancing: bool) -> None:
        """`overhead` is what a micro-batch costs, in tokens."""
        self.accelerator, self.overhead, self.balancing = accelerator, overhead, balancing
        self.clock = ComputeClock(model, accelerator.device)
        self.speeds = [1.0] * accelerator.num_processes
        self.computing = [0.0] * accelerator.num_processes
        self.steps, self.elapsed, self.warned = 0, 0.0, False

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        """A step's time runs from asking for its data, and leaves out evaluating and saving."""
        self.began = time.perf_counter()
        for batch in batches:
            self.clock.start()
            yield batch
            self.began = time.perf_counter()

    def measure(self, tokens: list[int]) -> dict[str, float]:
        """This process's work in the step. `tokens` has an entry for each micro-batch."""
        return {"tokens": sum(tokens), "micro_batches": len(tokens), "computing": self.clock.seconds()}

    def end_step(self, everyone: dict[str, list[float]]) -> dict[str, float]:
        """Update the speeds from what all processes measured, and return the step's timing for the log."""
        seconds, self.steps = time.perf_counter() - self.began, self.steps + 1
        if self.steps > 1 and all(everyone["computing"]):  # the first step is spent warming up
            sizes = zip(everyone["tokens"], everyone["micro_batches"])
            work = [tokens + count * self.overhead for tokens, count in sizes]
            self._observe(work, everyone["computing"], seconds)
        return {"seconds": seconds, "padded_tokens": int(sum(everyone["tokens"]))}

    def _observe(self, work: Sequence[float], computing: Sequence[float], elapsed: float) -> None:
        if self.balancing:
            measured = [amount / seconds for amount, seconds in zip(work, computing)]
            mean = sum(measured) / len(measured)
            self.speeds[:] = [old + SMOOTHING * (new / mean - old) for old, new in zip(self.speeds, measured)]
        elif not self.warned:
            self.computing = [total + seconds for total, seconds in zip(self.computing, computing)]
            self.elapsed += elapsed
            if self.steps >= STEPS_TO_JUDGE:
                self._warn_of_waiting()

    def _warn_of_waiting(self) -> None:
        waiting = (max(self.computing) - min(self.computing)) / self.elapsed
        if waiting > TOO_MUCH_WAITING:
            self.warned = True
            logger.warning(
                f"{waiting:.0%} of the time goes on waiting for process "
                f"{self.computing.index(max(self.computing))}. With --balance speed, faster processes take "
                "more of each step."
            )
