"""How fast each process computes, apart from the time that it waits for the others."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from evenstep.planning import Planner

T = TypeVar("T")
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
        self.runs = isinstance(model, DistributedDataParallel)
        if isinstance(model, DistributedDataParallel):
            model.register_comm_hook(None, self._reduce)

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

    def _reduce(
        self, state: None, bucket: torch.distributed.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        if bucket.is_last():
            self.ended = self._now()
        return allreduce_hook(None, bucket)  # type: ignore[arg-type]

    def _now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)  # the host runs ahead of a GPU
        event.record()
        return event


class Agreed(NamedTuple):
    signal: int
    """The signal that any process has had, or 0."""

    save: bool
    timing: dict[str, float]


class Pace:
    """Every process is told the same timings, so all arrive at the same speeds, and plan alike."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, planner: Planner, balancing: bool) -> None:
        self.accelerator, self.planner, self.balancing = accelerator, planner, balancing
        self.clock = ComputeClock(model, accelerator.device)
        self.speeds = [1.0] * accelerator.num_processes
        self.computing = [0.0] * accelerator.num_processes
        self.steps, self.elapsed, self.warned = 0, 0.0, False

    def timed(self, shares: Iterable[T]) -> Iterator[T]:
        """A step's time runs from asking for its data, and leaves out evaluating and saving."""
        self.began = time.perf_counter()
        for share in shares:
            self.clock.start()
            yield share
            self.began = time.perf_counter()

    def end_step(self, tokens: list[int], signal: int, save: bool) -> Agreed:
        """One small gather, after which all processes know the same. `tokens` is by micro-batch."""
        own = torch.tensor(
            [[signal, save, sum(tokens), len(tokens), self.clock.seconds()]], dtype=torch.float32
        )
        everyone = self.accelerator.gather(own.to(self.accelerator.device)) if len(self.speeds) > 1 else own
        signals, saves, padded, counts, computing = zip(*everyone.tolist())
        seconds, self.steps = time.perf_counter() - self.began, self.steps + 1
        if self.steps > 1 and all(computing):  # the first step is spent warming up
            work = [total + count * self.planner.overhead for total, count in zip(padded, counts)]
            self._observe(work, computing, seconds)
        return Agreed(int(max(signals)), any(saves), {"seconds": seconds, "padded_tokens": int(sum(padded))})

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
