"""The global generators of Python, NumPy, torch and a device."""

import ctypes
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from evenstep.lib.tensors import seed_host, set_host_seed

SEEDS = np.random.RandomState()  # seeding one takes a tenth of the time of making one


def seed_from(key: Sequence[int], seed_device: Callable[[int], None]) -> None:
    """As `set_seed`, which takes a millisecond: torch notes a stack trace for each kind of unused device."""
    SEEDS.seed(key)
    set_host_seed(seed := int(SEEDS.randint(2**31)))
    seed_device(seed)


def device_state(device: torch.device) -> Any:
    """Of a device that isn't the host, as a value that can be compared."""
    return device.type != "cpu" and torch.get_device_module(device).get_rng_state(device).numpy().tobytes()


class HostState:
    """Of the host's generators, to tell later whether anything has drawn from them."""

    def __init__(self) -> None:
        self.of_torch, self.others = torch.get_rng_state(), python_and_numpy_state()

    def has_changed(self, tickets: int = 0) -> bool:
        """By more than this many integers from torch."""
        expected = self.of_torch
        if tickets:
            replayed = torch.Generator().set_state(expected)
            torch.empty(tickets, dtype=torch.int64, device="cpu").random_(generator=replayed)
            expected = replayed.get_state()
        return not torch.equal(expected, torch.get_rng_state()) or self.others != python_and_numpy_state()


def python_and_numpy_state() -> tuple:
    """NumPy's is read where it lies, as 624 words and a position. Its own `state` takes 40 times as long."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = isinstance(bits, np.random.MT19937)
    return random.getstate(), ctypes.string_at(bits.ctypes.state_address, 625 * 4) if is_usual else bits.state


@contextmanager
def same_numbers(device: torch.device) -> Iterator[None]:
    """Within it, the generators give the same numbers each time. Afterwards they are as they were."""
    of_python, of_numpy, devices = random.getstate(), np.random.get_state(), [device] * (device.type != "cpu")
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            seed_host([0])
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
