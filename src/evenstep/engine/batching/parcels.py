"""How a step's micro-batches get from a loader worker to the training process.

torch shares each tensor by itself, through /dev/shm, and runs out of that or of file descriptors. Here small
tensors go through the pipe, and all large ones of a step lie in one anonymous file, which is mapped.
"""

import io
import mmap
import os
import pickle
from multiprocessing import reduction
from typing import Any, BinaryIO

import torch
from torch import Tensor

from evenstep.engine.data.cache import Compact

LARGE = 2**17 if hasattr(os, "memfd_create") else float("inf")  # bytes; only Linux has such files


class Parcel:
    """Leaves a worker as bytes and a file, and arrives as its content."""

    def __init__(self, content: Any) -> None:
        self.pickled, self.places = io.BytesIO(), list[slice]()
        self.file: BinaryIO | None = None
        Packer(self.pickled, protocol=5, buffer_callback=self.set_aside).dump(content)

    def set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns True for a buffer that is to stay in the pickle."""
        if buffer.raw().nbytes < LARGE:
            return True
        self.file = self.file or os.fdopen(os.memfd_create("micro-batches"), "r+b")
        start = self.file.seek(-self.file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
        self.places.append(slice(start, start + self.file.write(buffer.raw())))
        return False

    def __reduce__(self) -> tuple:
        handle = None
        if self.file:
            self.file.flush()
            handle = reduction.DupFd(self.file.fileno())
            self.file.close()
        return unpack, (self.pickled.getvalue(), self.places, handle)


def unpack(pickled: bytes, places: list[slice], handle: Any) -> Any:
    if not handle:
        return pickle.loads(pickled)
    with os.fdopen(handle.detach(), "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    return pickle.loads(pickled, buffers=[memory[place] for place in places])


class Packer(Compact):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
        if not (is_plain and value.nbytes >= LARGE):
            return super().reducer_override(value)
        dense = value if value.untyped_storage().nbytes() == value.nbytes else value.clone()
        raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return tensor_in, (pickle.PickleBuffer(raw), dense.dtype, dense.shape, dense.stride())


def tensor_in(buffer: memoryview, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)
