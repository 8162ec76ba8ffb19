"""Several processes: 1 against 2, virtual devices, one of two at half speed, and the planner's own time.

python -m benchmarks.scaling --data sst2/train_6920.tsv [--model NAME] [--repeats 3]
"""

import argparse
import random
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from evenstep.engine.batching.planning import Planner
from evenstep.engine.model.module import TaskModule
from evenstep.lib.host import usable_cores
from tests.support.faults import rank
from tests.support.launch import train

STEPS, SETTLING = 10, 5


def halve_second_process() -> None:
    """It sleeps as long as it computed: after the forward pass, and after each layer of the backward one."""
    plain, since = TaskModule.losses, [0.0]

    def pause(*_: Any) -> None:
        time.sleep(time.perf_counter() - since[0])
        since[0] = time.perf_counter()

    def losses(self: TaskModule, batch: Any, size: int) -> Any:
        if not since[0]:
            for weight in self.parameters():
                weight.register_hook(pause)
        since[0] = time.perf_counter()
        result = plain(self, batch, size)
        pause()
        return result

    if rank() == 1:
        TaskModule.losses = losses  # type: ignore[method-assign]


def planner_milliseconds(**settings: Any) -> float:
    rng = random.Random(0)
    lengths = [min(512, 4 + int(rng.lognormvariate(4, 0.9))) for _ in range(4096)]
    return 1000 * statistics.median(
        timeit.repeat(partial(Planner(64, **settings).plan, lengths, 0), number=1, repeat=21)
    )


def main(data: Path, model: str, repeats: int) -> None:
    flags = ["--model", model, "--train_data", data.absolute(), "--eval_share", 0, "--batch_size", 64]
    flags += ["--max_steps", STEPS, "--logging_steps", 1]
    slow = [halve_second_process]
    layouts: dict[str, tuple[int, list, list]] = {
        "1 process": (1, [], []),
        "1 process, `--virtual_devices 2`": (1, [], ["--virtual_devices", 2]),
        "1 process, `--virtual_devices 8`": (1, [], ["--virtual_devices", 8]),
        "2 processes": (2, [], []),
        "2 processes, `--virtual_devices 8`": (2, [], ["--virtual_devices", 8]),
        "2 processes, one at half speed": (2, slow, []),
        "the same with `--balance speed`": (2, slow, ["--balance", "speed"]),
    }
    speeds: dict[str, list[float]] = {name: [] for name in layouts}
    for _ in range(repeats):
        for name, (processes, hooks, extra) in layouts.items():
            with tempfile.TemporaryDirectory() as folder:
                threads = {"OMP_NUM_THREADS": max(1, usable_cores() // processes)}
                run = train(
                    folder, *flags, *extra, processes=processes, hooks=hooks, env=threads, timeout=900
                )
                steps = run.ok().steps[SETTLING:]
                speeds[name].append(
                    sum(line["tokens"] for line in steps) / sum(line["seconds"] for line in steps)
                )
    print("| Layout | Tokens/s (range) |\n|---|---|")
    for name, measured in speeds.items():
        print(f"| {name} | {statistics.median(measured):.0f} ({min(measured):.0f}-{max(measured):.0f}) |")
    print("\n| Planning 4,096 examples on 64 processes | ms a step |\n|---|---|")
    for name, settings in {
        "padded": {},
        "packed": {"packed": True},
        "lockstep (FSDP)": {"lockstep": True},
    }.items():
        print(f"| {name} | {planner_milliseconds(**settings):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
