"""Several jobs in one XLA launch, since each launch costs its imports:  xla_jobs.py JOBS.json"""

import json
import sys
from pathlib import Path

from torch_xla.debug import metrics

from evenstep import eval as evaluating
from evenstep import train, training
from evenstep.config import Config
from evenstep.distributed.launching import started
from tests.support.gathers import assert_gathers


def compiles():
    return (metrics.metric_data("CompileTime") or [0])[0]


def main():
    plain = training.Learner.step
    for name, script, *flags in json.loads(Path(sys.argv[1]).read_text()):
        before = compiles()
        training.Learner.step = lambda *args, before=before: plain(*args) | {"compiles": compiles() - before}
        {"train": train, "eval": evaluating}[script].main(flags)
        print(f"{name} took {compiles() - before} compiles", flush=True)
    with started(Config()) as accelerator:
        assert accelerator.device.type == "xla"
        assert_gathers(accelerator)
