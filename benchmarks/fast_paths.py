"""What each fast path buys: the same steps with and without it, taking turns in one process.

    python -m benchmarks.fast_paths --data FOLDER [--steps 8]

FOLDER is as for benchmarks.speed.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from accelerate import Accelerator

from benchmarks.speed import WARM_UP, WORKLOADS
from evenstep.config import Config
from evenstep.distributed.choosing import backend_for
from evenstep.distributed.launching import started
from evenstep.evaluation import score_share
from evenstep.job import Job, load_training_data, make_task
from evenstep.loading import Loader
from evenstep.optimizing import make_optimizer
from evenstep.training import Learner


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


# The fast path, a workload, and the name and value that switch it off.
TRIALS: list[tuple[str, str, str, Any]] = [
    ("Packing", "sst2", "tasks.text.probe_packing", nothing),
    ("First tokens only", "sst2", "tasks.text_classification.probe_spared_linears", nothing),
    ("Attention by example", "wikitext", "fast.packing.LONG_ENOUGH_TO_SPLIT", math.inf),
    ("The chunked LM head", "wikitext", "tasks.next_token.head_is_plain", nothing),
    ("Blocks of the vocabulary", "wikitext-eval", "fast.lm_head.LOGITS_IN_A_BLOCK", math.inf),
]


def step_seconds(config: Config, accelerator: Accelerator, role: str) -> Iterator[float]:
    task = make_task(config)
    split, _ = load_training_data(task, accelerator)
    job = Job.build(task, accelerator, backend_for(accelerator, config))
    model, optimizer = accelerator.prepare(job.module, make_optimizer(job.module, config, fused=True))
    loader = Loader(task, job.planner(split, role, accelerator.device.type), accelerator)
    learner = Learner(job, model, optimizer, lambda done: config.learning_rate, loader)
    for done, (batch, share) in enumerate(loader.shares(split.batches(config, 0, None))):
        began = time.perf_counter()
        if role == "train":
            learner.step(batch, share, done)
        else:
            score_share(job, model.eval(), loader, batch, share)
        yield time.perf_counter() - began


def gains(config: Config, role: str, name: str, value: Any) -> Iterator[float]:
    with started(config) as accelerator:
        fast, plain = step_seconds(config, accelerator, role), step_seconds(config, accelerator, role)
        for seconds in fast:
            with mock.patch(f"evenstep.{name}", value):
                gain = next(plain) / seconds
            yield gain


def main(data: Path, steps: int) -> None:
    print("| Fast path | Workload | Speed with it: median (range) |\n|---|---|---|")
    for title, name, *switch in TRIALS:
        workload = WORKLOADS[name]
        flags: dict[str, Any] = {"train_data": str(data / workload.file), "max_steps": WARM_UP + steps}
        measured = list(
            gains(Config(**flags, **workload.flags), "train" if workload.steps else "eval", *switch)
        )[WARM_UP:]
        spread = f"{min(measured):.2f}-{max(measured):.2f}"
        print(f"| {title} | {name} | {statistics.median(measured):.2f}x ({spread}) |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=8)
    main(**vars(parser.parse_args()))
