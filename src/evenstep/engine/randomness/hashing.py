"""Random bits from int32 arithmetic that wraps, which every kind of device computes alike.

A value's bits are the hash of its row times the odd hash of its column. Only that product has the size of
the whole draw. Its high bits are uniform and pairwise independent, as in multiply-shift hashing.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SPREAD = 0x9E3779B9
NEXT_DRAW = 0x93D765DD  # a multiplier whose successive powers are unrelated (Steele and Vigna, 2021)


def signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def shifted(bits: Tensor, by: int) -> Tensor:
    """An unsigned shift. torch_xla shifts by dividing, which rounds alike only if the low bits are 0."""
    return ((bits & -(2**by)) >> by) & (2 ** (32 - by) - 1)


def mix(bits: Tensor) -> Tensor:
    """The hash known as lowbias32."""
    bits = (bits ^ shifted(bits, 16)) * 0x7FEB352D
    bits = (bits ^ shifted(bits, 15)) * signed(0x846CA68B)
    return bits ^ shifted(bits, 16)


def keys_for(seed: int, step: int | None, ids: Sequence[int]) -> Tensor:
    """One for the columns, one for draws that all examples share, then one for each example."""
    of_step = np.random.SeedSequence([seed, 0 if step is None else step + 1]).generate_state(3).view(np.int32)
    keys = torch.from_numpy(of_step)
    return torch.cat([keys[:2], mix(torch.tensor(ids).int() ^ keys[2])])


def stride(axis: int) -> int:
    """What one step along an axis adds to a key. So padding at the end of any axis changes no other value."""
    return signed(pow(SPREAD, axis + 1, 2**32))


def name_key(name: str) -> int:
    return zlib.crc32(name.encode()) | 1


def place_key(of_module: int, earlier_draws: int) -> int:
    """An odd factor for the columns, which tells one draw from another."""
    return signed(of_module * pow(NEXT_DRAW, earlier_draws, 2**32))


def kept(bits: Tensor, rate: float) -> Tensor:
    """False for that fraction of the values."""
    return bits >= min(int(rate * 2**32), 2**32 - 1) - 2**31


def fractions(bits: Tensor) -> Tensor:
    """Uniform in float32, strictly between 0 and 1. The low bits count here, so they are mixed again."""
    return shifted(mix(bits), 9).float() / 2**23 + 2**-24
