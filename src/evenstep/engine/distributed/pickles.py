"""Reading a checkpoint's pickles. A pickle can call any function, so it may name only plain values."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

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
