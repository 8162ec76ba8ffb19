"""Several jobs in one XLA launch, since each launch costs its imports:  xla_jobs.py JOBS.json"""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from torch_xla.debug import metrics

from evenstep import eval as evaluating
from evenstep import train
from evenstep.config import Config
from evenstep.distributed.launching import Launch
from tests.support.gathers import assert_gathers


def compiles():
    return (metrics.metric_data("CompileTime") or [0])[0]


def main():
    plain = train.train_step
    for name, script, *flags in json.loads(Path(sys.argv[1]).read_text()):
        before = compiles()
        train.train_step = lambda *args, before=before: plain(*args) | {"compiles": compiles() - before}
        {"train": train, "eval": evaluating}[script].main(flags)
        print(f"{name} took {compiles() - before} compiles", flush=True)
    with Launch(Config()) as launch:
        accelerator = launch.backend_for(Accelerator()).accelerator
        assert accelerator.device.type == "xla"
        assert_gathers(accelerator)
