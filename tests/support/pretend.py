"""A pretend accelerator on a CPU-only torch: real values, under the rules of real devices.

- As on CUDA, an operation on its tensors refuses one that was left on the host.
- As on Apple's GPU, it has random numbers of its own, of which torch's checkpointing knows nothing, and a
  copy that doesn't block may read its source after that was freed.
- `WAITS` gets an entry whenever the host would have to wait for it.

It computes in float32 on one process, and says nothing of kernels, streams or NCCL. torch takes one such
device in a process's life, so `install` is for a launched process: see `faults.on_pretend_device`.
"""

import os
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)
FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step)
FACTORIES += (aten.arange.default, aten.arange.start)

WAITS = []
"""The file whose code waited, for each wait."""

generator = torch.Generator()
kernels = torch.library.Library("aten", "IMPL")


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = False

    @staticmethod
    def __new__(cls, values):
        device = torch.device(torch._C._get_privateuse1_backend_name(), 0)
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_host!r})"

    def tolist(self):
        return self.cpu().tolist()

    # safetensors finds tied weights by their addresses.

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def data_ptr(self):
        return self.on_host.data_ptr()


def bare(value):
    return value.on_host if isinstance(value, DeviceTensor) else value


def only_passes_on(frame):
    package = frame.f_globals["__name__"].split(".")[0]
    return package in ("torch", "accelerate", "tests") or frame.f_code.co_name == "__torch_function__"


def note_wait():
    frame = sys._getframe(1)
    while frame.f_back and only_passes_on(frame):
        frame = frame.f_back
    WAITS.append(frame.f_globals["__name__"])


@contextmanager
def own_random_numbers():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def compute(operation, *args, **kwargs):
    kind = operation.overloadpacket
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if kind in INDEXING else []
    for tensor in tensors if kind not in COPIES else ():
        may_stay = tensor.ndim == 0 or any(tensor is index for index in indices)  # CUDA allows these two
        if not (isinstance(tensor, DeviceTensor) or may_stay):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operation} got a CPU one"
            )

    goes_to = args[0].device if kind is aten.copy_ else kwargs.get("device")
    to_host = goes_to is not None and goes_to.type == "cpu"
    if kind in READS or to_host or any(index.dtype == torch.bool for index in indices):
        note_wait()
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    with own_random_numbers() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
        result = operation(*tree_map(bare, args), **tree_map(bare, kwargs))
    given = {id(bare(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}

    def placed(value):
        is_moved = isinstance(value, torch.Tensor) and not to_host
        return given[id(value)] if id(value) in given else DeviceTensor(value) if is_moved else value

    if kind is aten.copy_ and args[2:] == (True,) and not isinstance(args[1], DeviceTensor):
        result.zero_()  # the source was gone by the time that the copy ran
    return tree_map(placed, result)


def install(name):
    def nothing(*args, **kwargs):
        return None

    module = SimpleNamespace(
        is_available=lambda: False,  # or torch.distributed.checkpoint would ask it for streams
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *_: generator.get_state(),
        set_rng_state=lambda state, *_: generator.set_state(state),
        synchronize=nothing,
        empty_cache=nothing,
    )
    _setup_privateuseone_for_python_backend(name, module)
    for factory in FACTORIES:  # they are given no DeviceTensor to dispatch on
        kernels.impl(factory, lambda *args, op=factory, **kwargs: compute(op, *args, **kwargs), "PrivateUse1")
    kernels.impl(
        aten._copy_from.default,
        lambda source, target, non_blocking=False: compute(aten.copy_.default, target, source, non_blocking),
        "PrivateUse1",
    )
    torch.__future__.set_swap_module_params_on_conversion(True)  # keeps tied weights tied, as CUDA does
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.is_available, torch.accelerator.empty_cache = lambda: True, nothing
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{name}:0"
