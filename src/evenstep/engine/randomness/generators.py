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


def python_and_numpy_state() -> tuple:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def torch_drew_only(tickets: int, since: torch.Tensor) -> bool:
    """Whether torch's host generator has given nothing else since it had this state."""
    replayed = torch.Generator().set_state(since)
    torch.empty(tickets, dtype=torch.int64, device="cpu").random_(generator=replayed)
    return torch.equal(replayed.get_state(), torch.get_rng_state())


@contextmanager
def same_numbers(device: torch.device) -> Iterator[None]:
    """Within it, the generators start from a fixed seed. Afterwards they are as they were."""
    of_python, of_numpy, devices = random.getstate(), np.random.get_state(), [device] * (device.type != "cpu")
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            seed_host([0])
            if devices:
                torch.get_device_module(device).manual_seed(0)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
