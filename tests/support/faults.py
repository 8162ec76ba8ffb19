"""Hooks for `launch.Group`: each runs in the launched process, and plants one fault there."""

import importlib
import os
import resource
import signal
import sys
import time
from functools import partial

import torch

from evenstep.module import TaskModule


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
def use_checkout(folder):
    """Run an edited copy of the project in place of the installed one."""
    sys.path.insert(0, f"{folder}/src")
    for name in [name for name in sys.modules if name.split(".")[0] == "evenstep"]:
        del sys.modules[name]


def before_step(action):
    plain = train_py().train_step

    def step(model, optimizer, scheduler, share, done, *rest):
        action(done + 1, model)
        return plain(model, optimizer, scheduler, share, done, *rest)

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
def fsdp_on_cpu():
    """Accelerate's own FSDP2 path works over gloo, but it only takes that path on a GPU."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY=os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP"),
        FSDP_RESHARD_AFTER_FORWARD="true",
        FSDP_CPU_RAM_EFFICIENT_LOADING="false",
        FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT",
    )
    plain = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # or it is soon reset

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
    """For each step: its micro-batches, the values read back to the host, and the gradient all-reduces."""
    from torch.overrides import TorchFunctionMode

    from evenstep.distributed import pace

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

    def step(model, optimizer, scheduler, share, *rest):
        counts.update(reads=0, reduces=0)
        with Reads():
            line = plain_step(model, optimizer, scheduler, share, *rest)
        print(f"syncs {len(share.micro_batches)} {counts['reads']} {counts['reduces']}")
        return line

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

    plain = TextClassification.encode_many
    TextClassification.encode_many = lambda self, rows: (
        print(f"encoding {len(rows)} rows") or plain(self, rows)
    )


@hook
def fail_to_join():
    """What happens to a script that leaves out cpu=True."""
    plain = train_py().Accelerator
    train_py().Accelerator = lambda **kwargs: plain(**kwargs | {"cpu": False})
