"""What keyed dropout costs: the same steps with it and with --native_dropout, taking turns in one process.

    python -m benchmarks.dropout_cost --data FOLDER [--steps 12]

FOLDER is as for benchmarks.speed. A GPU's host pays for each operation, so they are counted too.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from benchmarks.counting import Counting
from benchmarks.fast_paths import step_seconds
from benchmarks.workloads import WARM_UP, WORKLOADS
from evenstep.config import Config
from evenstep.engine.distributed.launching import Launch


def operations(steps: Iterator[float]) -> int:
    with Counting() as counting:
        next(steps)
    return counting.count


def main(data: Path, steps: int) -> None:
    print(
        "| Workload | Speed against torch's dropout: median (range) | Operations in a step | With torch's |"
    )
    print("|---" * 4 + "|")
    for name in ("sst2", "wikitext"):
        flags: dict[str, Any] = {"train_data": str(data / WORKLOADS[name].file), "max_steps": 1000}
        flags |= WORKLOADS[name].flags
        with Launch(Config(**flags)) as launch:
            backend = launch.backend_for(Accelerator(cpu=launch.on_cpu))
            keyed, native = (
                step_seconds(Config(**flags, native_dropout=on), backend) for on in (False, True)
            )
            ratios = [next(native) / next(keyed) for _ in range(WARM_UP + steps)][WARM_UP:]
            speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {name} | {speed} | {operations(keyed):,} | {operations(native):,} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=12)
    main(**vars(parser.parse_args()))
