"""Several jobs in one XLA launch, since each launch costs its imports:  xla_jobs.py JOBS.json"""

import json
import math
import sys
from pathlib import Path

from accelerate import Accelerator
from torch_xla import backends
from torch_xla.debug import metrics

from evenstep import eval as evaluating
from evenstep import train
from evenstep.config import Config
from evenstep.engine.distributed.launching import Launch
from evenstep.lib.storage import digest
from tests.support.gathers import assert_gathers

COUNTED = {"compiles": "CompileTime", "graphs": "ExecuteTime", "reads": "TransferFromDeviceTime"}


def count(what):
    return (metrics.metric_data(COUNTED[what]) or [0])[0]


def watched(plain, name):
    """In a job whose name has nan in it, the last replica has a NaN loss in the steps that follow that word.

    Each prints its last weights. A step logs the counts up to its start.
    """
    before, bad = {what: count(what) for what in COUNTED}, name.partition("nan")[2]

    def step(model, optimizer, scheduler, batch, config, accelerator, backend):
        counts = {what: count(what) - before[what] for what in COUNTED}
        spoils = str(batch.step + 1) in bad and accelerator.is_last_process
        with model.register_forward_hook(lambda _, __, loss: {"": loss[""] * math.nan} if spoils else None):
            values = plain(model, optimizer, scheduler, batch, config, accelerator, backend)
        if bad and batch.global_batch.is_last:
            print(f"weights {digest([weight.detach().cpu().numpy() for weight in model.parameters()])}")
        if batch.step == 0:
            print(f"{name} multiplied at the {backends.get_mat_mul_precision()} precision", flush=True)
        return values | counts

    return step


def main():
    plain = train.train_step
    for name, script, *flags in json.loads(Path(sys.argv[1]).read_text()):
        before, train.train_step = {what: count(what) for what in COUNTED}, watched(plain, name)
        {"train": train, "eval": evaluating}[script].main(flags)
        for what in COUNTED:
            print(f"{name} took {count(what) - before[what]} {what}", flush=True)
        assert backends.get_mat_mul_precision() == "default"
    with Launch(Config()) as launch:
        accelerator = launch.backend_for(Accelerator()).accelerator
        assert accelerator.device.type == "xla"
        assert_gathers(accelerator)
