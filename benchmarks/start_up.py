"""From the command to the first step, with a warm cache, beside the same job as a Trainer script.

    python -m benchmarks.start_up --data FOLDER [--rounds 3]

FOLDER is as for benchmarks.speed. The first step begins with the first forward pass that records gradients.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.rounds import last_line_of, spread
from benchmarks.workloads import WORKLOADS, write_inputs

HERE = Path(__file__).parent


@contextmanager
def commands(name: str, data: Path) -> Iterator[tuple[list, list]]:
    """Of one job, for Trainer and for evenstep. Each still needs an output folder."""
    job = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(job, data, Path(folder), scale=2)
        rows = Path(folder) / "rows.jsonl"
        theirs = [HERE / "trainer_script.py", json.dumps(job.flags), rows]
        yield theirs, [HERE.parent / "train.py", *job.words, "--train_data", rows, "--output_dir"]


def seconds_of(*command: object) -> float:
    with tempfile.TemporaryDirectory() as output:
        began = time.time()
        return float(last_line_of("-m", "benchmarks.until_first_step", *command, output)) - began


def main(data: Path, rounds: int) -> None:
    print("| Job | Trainer, s | evenstep, s | Its time: median (range) |\n|---|---|---|---|")
    for name in ("lora", "sst2"):
        with commands(name, data) as (theirs, ours):
            turns = [(seconds_of(*theirs), seconds_of(*ours)) for _ in range(1 + rounds)]
        del turns[0]  # which filled the caches
        trainer, evenstep = map(statistics.median, zip(*turns))
        print(
            f"| {name} | {trainer:.1f} | {evenstep:.1f} | {spread([b / a for a, b in turns])} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
