"""The global generators of Python, NumPy, torch and a device."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed

from evenstep.lib.tensors import seed_host


def seed_from(*key: int) -> None:
    set_seed(int(np.random.RandomState(key).randint(2**31)))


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
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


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
