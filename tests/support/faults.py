"""Hooks for `launch.Group`: each runs in the launched process, and plants one fault there."""

import errno
import fcntl
import importlib
import itertools
import json
import os
import resource
import signal
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from evenstep.engine.batching.collating import Collator
from evenstep.engine.model.module import TaskModule
from evenstep.lib.errors import UserError
from tests.support.launch import free_port, wait_until


def hook(function):
    """`hook(a, b)` makes something that can be sent to a process and called there."""
    HOOKS[function.__name__] = function
    return lambda *args, **kwargs: partial(call, function.__name__, args, kwargs)


def call(name, args, kwargs):
    HOOKS[name](*args, **kwargs)


HOOKS = {}


def rank():
    return int(os.environ.get("RANK", 0))


def train_py():
    """Looked up late, since `use_checkout` may have replaced it."""
    return importlib.import_module("evenstep.train")


@hook
def cap_memory(size):
    limit = psutil.Process().memory_info().vms + size
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@hook
def use_checkout(folder):
    """Run an edited copy of the project in place of the installed one."""
    sys.path.insert(0, f"{folder}/src")
    for name in [name for name in sys.modules if name.split(".")[0] == "evenstep"]:
        del sys.modules[name]


def before_step(action):
    plain = train_py().train_step

    def step(model, optimizer, scheduler, batch, *rest):
        action(batch.step + 1, model)
        return plain(model, optimizer, scheduler, batch, *rest)

    train_py().train_step = step


def around_loss(change):
    """`change(losses, size, step)` gives the losses of a training micro-batch."""
    plain, now = TaskModule.losses, []
    before_step(lambda step, _: now.append(step))
    TaskModule.losses = lambda self, batch, size: change(plain(self, batch, size), size, now[-1])


@hook
def signal_in_step(step, number=signal.SIGTERM, process=0):
    before_step(lambda now, _: now == step and rank() == process and os.kill(os.getpid(), number))


@hook
def signal_at_first_update():
    """Through torch, so that it works however train.py is edited."""
    register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))


@hook
def raise_in_step(step, process):
    def action(now, _):
        if now == step and rank() == process:
            raise ZeroDivisionError("the planted error")

    before_step(action)


@hook
def disk_full_from_step(step):
    """A real failure to write, from the kernel: no file may grow past 20 kB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before_step(lambda now, _: now == step and resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


@hook
def out_of_memory(above, process=0, where="forward", training_only=True):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory (planted)")

    plain = TaskModule.forward

    def forward(self, batch, size, predict=False):
        result = plain(self, batch, size, predict)
        if size > above and rank() == process and not (predict and training_only):
            if where == "forward":
                fail()
            # At the first layer, so that the later ones have already added to their gradients.
            handle = next(self.parameters()).register_hook(lambda _: (handle.remove(), fail()))
        return result

    TaskModule.forward = forward


@hook
def nan_in_steps(steps, process=0):
    def change(losses, size, step):
        return {
            name: loss * (torch.nan if step in steps and rank() == process else 1)
            for name, loss in losses.items()
        }

    around_loss(change)


@hook
def seconds_per_example(by_process):
    around_loss(lambda losses, size, step: time.sleep(size * by_process[rank()]) or losses)


@hook
def fsdp_on_cpu(efficient_loading=True):
    """Accelerate's own FSDP2 path works over gloo, but it only takes that path on a GPU."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY=os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP"),
        FSDP_RESHARD_AFTER_FORWARD="true",
        FSDP_CPU_RAM_EFFICIENT_LOADING=str(efficient_loading),
        FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT",
    )
    if "WORLD_SIZE" not in os.environ:  # on a CPU, Accelerate makes no group for one process
        os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    plain = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # or it is soon reset
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = init


@hook
def print_shards():
    def action(step, model):
        if step == 2:
            local = sum(weight.to_local().numel() for weight in model.parameters())
            units = [type(part).__name__ for part in model.modules() if hasattr(part, "reshard")]
            print(f"holds {local / sum(weight.numel() for weight in model.parameters()):.1f} in {units}")

    before_step(action)


@hook
def print_syncs():
    """For each whole turn of the loop but the last: its micro-batches, reads by the host, and all-reduces."""
    from torch.overrides import TorchFunctionMode

    from evenstep.engine.distributed import pace

    counts, plain_step, plain_reduce = {}, train_py().train_step, pace.allreduce_hook

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["reads"] += func.__name__ in (
                "item",
                "tolist",
                "__bool__",
                "__float__",
                "__int__",
                "nonzero",
            )
            return func(*args, **(kwargs or {}))

    def reduce(state, bucket):
        counts["reduces"] += bucket.is_last()
        return plain_reduce(state, bucket)

    def step(model, optimizer, scheduler, batch, *rest):
        if counts:
            print(f"syncs {counts['micro_batches']} {counts['reads']} {counts['reduces']}")
        else:
            Reads().__enter__()
        counts.update(micro_batches=len(batch.micro_batches), reads=0, reduces=0)
        return plain_step(model, optimizer, scheduler, batch, *rest)

    train_py().train_step, pace.allreduce_hook = step, reduce


@hook
def count_compiles():
    def backend(graph, inputs):
        print("compiled a graph")
        return graph.forward

    torch.compile = partial(torch.compile, backend=backend)


@hook
def print_encoding():
    from evenstep.tasks.text_classification import TextClassification

    plain = TextClassification.look_ahead
    TextClassification.look_ahead = lambda self, rows: (
        print(f"encoding {len(rows)} rows") or plain(self, rows)
    )


@hook
def fail_to_join():
    """What happens to a script that leaves out cpu=True."""
    plain = train_py().Accelerator
    train_py().Accelerator = lambda **kwargs: plain(**kwargs | {"cpu": False})


@hook
def on_pretend_device(name="pretend"):
    """It prints, for each whole step of the loop, its micro-batches and whose code waited for the device."""
    from tests.support import pretend

    pretend.install(name)
    plain, sizes = train_py().train_step, []

    def step(model, optimizer, scheduler, batch, *rest):
        if sizes:
            print("waits", json.dumps([sizes[-1], pretend.WAITS]))
        pretend.WAITS.clear()
        sizes.append(len(batch.micro_batches))
        return plain(model, optimizer, scheduler, batch, *rest)

    train_py().train_step = step


@hook
def replace(name, value):
    """Set an attribute, given by its whole dotted name, to a plain value."""
    pytest.MonkeyPatch().setattr(name, value)


@hook
def memory_to_spare():
    """As on a large GPU. It prints whether each step's last backward pass all-reduces."""
    plain = train_py().accumulate
    train_py().Backend.has_memory_to_spare = lambda self: True
    train_py().accumulate = lambda model, batch, *rest: (
        print(f"rank {rank()} overlaps: {batch.micro_batches[-1].syncs}") or plain(model, batch, *rest)
    )


@hook
def few_open_files(most):
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@hook
def on_windows():
    """Two of its facts: only a file that is open for writing can be synced, and a pipe takes cp1252."""
    plain = os.fsync

    def fsync(handle):
        if fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        plain(handle)

    os.fsync = fsync
    sys.stdout.reconfigure(encoding="cp1252", errors="strict")


@hook
def like_mps_before_torch_2_13():
    """For the pretend device."""
    from tests.support import pretend

    def missing(*args):
        raise NotImplementedError("aten::_assert_async.msg is not implemented for the MPS device")

    pretend.DeviceTensor.is_mps, torch._assert_async = True, missing


@hook
def leave_on_the_host():
    around_loss(lambda losses, size, step: {name: loss * torch.ones(size) for name, loss in losses.items()})


@hook
def in_a_thread():
    """As torch_xla's launcher calls `main`."""
    plain = train_py().main
    train_py().main = lambda argv: ThreadPoolExecutor().submit(plain, argv).result()


@hook
def recording_trackers():
    """Stand-ins for two services, which print what they are sent."""
    from accelerate import tracking

    for service in ("wandb", "mlflow"):

        class Recording(tracking.GeneralTracker):
            name, requires_logging_directory, tracker = service, False, None

            def __init__(self, project, **settings):
                print(self.name, "project", project)

            def log(self, values, step):
                print(self.name, "step", step) if "loss" in values else None

        tracking.LOGGER_TYPE_TO_CLASS[service] = Recording
        tracking._available_trackers.append(tracking.LoggerType(service))


@hook
def print_gathered_weights():
    """How many weights that were gathered from their shards are still held, whenever one more is."""
    from torch.distributed.tensor import DTensor

    plain, held = DTensor.full_tensor, weakref.WeakValueDictionary()

    def full_tensor(self):
        print(f"holding {len(held)} gathered")
        held[object()] = full = plain(self)
        return full

    DTensor.full_tensor = full_tensor


@hook
def nudge_a_weight(step, by, process=1):
    def action(now, model):
        if now == step and rank() == process:
            next(model.parameters()).data[3, 0] += by

    before_step(action)


@hook
def unlike_devices():
    """Each process says that it has another kind."""
    train_py().Backend.describe = lambda self: f"kind {rank()}"


@hook
def kill_inside_save(step):
    """Once that step's tensors are written, and before their folder has its name."""
    from evenstep.lib import storage

    plain = storage.publish
    storage.publish = lambda partial, path: (
        os.kill(os.getpid(), signal.SIGKILL) if path.name == f"step-{step}" else plain(partial, path)
    )


@hook
def close_pipe_in_step(step):
    """As `| head` does. With step 0, before the first line."""

    def close():
        reading, writing = os.pipe()
        os.dup2(writing, 1)
        os.close(reading)

    if step:
        before_step(lambda now, _: now == step and (close(), print("a line of the task's")))
    else:
        close()
        sys.stdout = os.fdopen(1, "w", closefd=False)


@hook
def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@hook
def mistake_in_step(step, process):
    def action(now, _):
        if now == step and rank() == process:
            raise UserError("the planted mistake")

    before_step(action)


@hook
def freeze_worker_in_batch(number):
    """By itself. Stopped from outside, it might hold one of torch's locks, which a task's code never does.

    It waits for the step before to begin: a thread sends the batches, and would freeze with one unsent.
    """
    plain, made = Collator.__getitem__, itertools.count(1)
    arrived, say_so = os.pipe()
    before_step(lambda step, _: step == number - 1 and os.write(say_so, b"."))

    def make(collator, planned):
        if torch.utils.data.get_worker_info() and next(made) == number:
            os.read(arrived, 1)
            signal.raise_signal(signal.SIGSTOP)
        return plain(collator, planned)

    Collator.__getitem__ = make


@hook
def disk_full_for_the_model():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    plain = train_py().engine.RunFolder.finish
    train_py().engine.RunFolder.finish = lambda *args: (
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000)) or plain(*args)
    )


@hook
def evaluate_once_there_is(file):
    script = importlib.import_module("evenstep.eval")
    plain = script.evaluate
    script.evaluate = lambda *args: wait_until(file.exists) or plain(*args)
