"""What each fast path buys: the same steps with and without it, taking turns in one process.

    python -m benchmarks.fast_paths --data FOLDER [--steps 8]

FOLDER is as for benchmarks.speed.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

from accelerate import Accelerator

from benchmarks.workloads import WARM_UP, WORKLOADS
from evenstep.bases.fast.probing import Unfit
from evenstep.config import Config
from evenstep.engine.batching.loader import Loader
from evenstep.engine.data.splits import load_splits
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.launching import Launch
from evenstep.engine.model.building import build_module, make_task
from train import make_optimizer, make_scheduler, train_step


def unfit(*args: Any, **kwargs: Any) -> None:
    raise Unfit("it is switched off")


# The fast path, a workload, and the name and value that switch it off.
TRIALS: list[tuple[str, str, str, Any]] = [
    ("Packing", "sst2", "bases.fast.paths.probe_packing", unfit),
    ("First tokens only", "sst2", "bases.fast.paths.probe_first_token", unfit),
    ("Attention by example", "lora", "bases.fast.packing.LONG_ENOUGH_TO_SPLIT", math.inf),
    ("The chunked LM head", "wikitext", "bases.fast.paths.probe_head", unfit),
    ("GELU in one kernel", "wikitext", "bases.fast.paths.replace_gelus", lambda model, on_cpu: None),
]


def step_seconds(config: Config, backend: Backend) -> Iterator[float]:
    task, accelerator = make_task(config), backend.accelerator
    split, _ = load_splits(task, config, accelerator)
    module = build_module(task, config, backend, split, None)
    model, optimizer = accelerator.prepare(module, make_optimizer(module, config, backend))
    scheduler = make_scheduler(optimizer, config, config.max_steps)
    loader = Loader(module, config, split, backend)
    with closing(loader.local_batches(split.batches(config, 0, None))) as batches:
        for batch in batches:
            began = time.perf_counter()
            train_step(model, optimizer, scheduler, batch, config, accelerator, backend)
            yield time.perf_counter() - began


def gains(config: Config, name: str, value: Any) -> Iterator[float]:
    with Launch(config) as launch:
        backend = launch.backend_for(Accelerator(cpu=launch.on_cpu))
        fast, plain = step_seconds(config, backend), step_seconds(config, backend)
        for seconds in fast:
            with mock.patch(f"evenstep.{name}", value):
                gain = next(plain) / seconds
            yield gain


def main(data: Path, steps: int) -> None:
    print("| Fast path | Workload | Speed with it: median (range) |\n|---|---|---|")
    for title, name, *switch in TRIALS:
        workload = WORKLOADS[name]
        flags: dict[str, Any] = {"train_data": str(data / workload.file), "max_steps": WARM_UP + steps}
        measured = list(gains(Config(**flags, **workload.flags), *switch))[WARM_UP:]
        spread = f"{min(measured):.2f}-{max(measured):.2f}"
        print(f"| {title} | {name} | {statistics.median(measured):.2f}x ({spread}) |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=8)
    main(**vars(parser.parse_args()))
