"""A checkpoint's files: a flat dict of tensors, sharded or not, through torch.distributed.checkpoint.

A pickle can call any function, so those of a checkpoint may name only plain values.
"""

import io
import pickle
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.tensor import DTensor

from evenstep.engine.distributed.backend import Backend
from evenstep.lib.errors import UserError

ALLOWED = {
    "builtins": "Ellipsis bool bytearray bytes complex dict float frozenset int list range set slice str "
    "tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "numpy": "dtype ndarray",
    **dict.fromkeys(("numpy.core.multiarray", "numpy._core.multiarray"), "_reconstruct scalar"),
    **dict.fromkeys(("numpy.core.numeric", "numpy._core.numeric"), "_frombuffer"),
    "torch": "Size device",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    # Not BytesStorageMetadata, whose entries torch would unpickle with no limits.
    "torch.distributed.checkpoint.metadata": "ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
}


class SummedFile(io.FileIO):
    """Keeps the checksum of what is written to it, so that nobody has to read it again."""

    checksum = 0

    def write(self, content: Any) -> int:
        written = super().write(content)
        self.checksum = zlib.crc32(memoryview(content).cast("B")[:written], self.checksum)
        return written


class SummingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        with io.BufferedWriter(file := SummedFile(path, mode)) as stream:
            yield stream
        self.checksums[Path(path).name] = file.checksum


class TensorWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would pickle the folder's Path, and its own tools couldn't open that everywhere."""


class TensorReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        file = Path(self.path) / ".metadata"
        return unpickle(file.read_bytes(), file)


def save_tensors(tensors: dict[str, Tensor], folder: Path, backend: Backend) -> dict[str, int]:
    """Shards are written by all processes. Replicas are alike, so the main process writes them alone.

    Returns the checksums of this process's files.
    """
    writer = TensorWriter(folder)
    writer.fs = files = SummingFileSystem()
    if backend.sharded or backend.accelerator.is_main_process:
        with plain_errors():
            state = {name: backend.to_save(tensor.detach()) for name, tensor in tensors.items()}
            # Without this, a buffer that every process has would be taken from any one of them.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(state, storage_writer=writer, planner=planner, no_dist=not backend.sharded)
    return files.checksums


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Their shapes and types, on the meta device."""
    entries: Any = TensorReader(folder).read_metadata().state_dict_metadata
    return {name: torch.empty(e.size, dtype=e.properties.dtype, device="meta") for name, e in entries.items()}


@torch.no_grad()
def load_tensors(tensors: dict[str, Tensor], folder: Path, backend: Backend) -> None:
    """Fill the tensors in place, each process reading the parts that it holds."""
    targets = {name: backend.to_save(tensor.detach()) for name, tensor in tensors.items()}
    read_into(targets, folder, sharded=backend.sharded)
    for name, tensor in tensors.items():
        if tensor.device != targets[name].device:
            tensor.copy_(targets[name])
    backend.run_graph()


def read_into(tensors: dict[str, Tensor], folder: Path, *, sharded: bool = False) -> None:
    with plain_errors(), torch.no_grad():
        dcp.load(dict(tensors), storage_reader=TensorReader(folder), no_dist=not sharded)


def all_finite(tensors: Sequence[Tensor], backend: Backend) -> bool:
    """Of the parts that this process holds. In pieces, since `isfinite` copies what it is given."""
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    pieces = (piece for tensor in local for piece in backend.to_save(tensor.detach()).flatten().split(2**20))
    return all(piece.isfinite().all() for piece in pieces)


@contextmanager
def plain_errors() -> Iterator[None]:
    """CheckpointException isn't an Exception, and wraps the error that a user needs to see."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is|TypedStorage is deprecated")
            yield
    except CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickled Path names its system, and on Python 3.13 a module that earlier versions lack.
        if module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"):
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in ALLOWED.get(module, "").split():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not a plain value")


def unpickle(content: bytes, what: object) -> Any:
    try:
        return PlainUnpickler(io.BytesIO(content)).load()
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{what} can't be loaded without running code: {error}. A checkpoint may hold only tensors, "
            "NumPy arrays, numbers, texts, and lists, sets and dicts of those."
        ) from None
