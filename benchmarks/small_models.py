"""A DatasetTask against the script that it replaces: the same model, items, optimizer, clipping and schedule.

    python -m benchmarks.small_models [--jobs cnn mlp] [--rounds 3]

Every run is a new process, and the two take turns. One stopwatch, on the optimizer's step, times both.
"""

import argparse
import statistics
import sys
import tempfile
import time
from types import SimpleNamespace
from typing import Any

from benchmarks.rounds import last_line_of, spread

BATCH_SIZE = {"cnn": 32, "mlp": 64}
STEPS, WARM_UP = {"cnn": 1500, "mlp": 5000}, 100
RATE = 1e-3


def task_of(job: str) -> Any:
    from benchmarks.mlp import MLP
    from examples.coordinates_cnn import Coordinates

    return {"cnn": Coordinates, "mlp": MLP}[job]


def with_evenstep(job: str) -> None:
    from train import run

    with tempfile.TemporaryDirectory() as folder:
        flags = {"batch_size": BATCH_SIZE[job], "max_steps": STEPS[job], "learning_rate": RATE}
        run(task=task_of(job), eval_share=0, output_dir=folder, **flags)


def plain_loop(job: str) -> None:
    import torch

    task = object.__new__(task_of(job))  # only as a holder of the script's three parts
    task.config, task.options = SimpleNamespace(eval_data=None), SimpleNamespace(images=4000, beta=0.05)
    loader = torch.utils.data.DataLoader(task.datasets()[0], BATCH_SIZE[job], shuffle=True)
    model, criterion = task.build_model(), task.criterion
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS[job])
    for _ in range(STEPS[job] // len(loader)):
        for inputs, targets in loader:
            criterion(model(inputs), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def time_a_step(job: str, contender: str) -> None:
    if contender == "evenstep":
        import train  # noqa: F401 (before torch, as in a launch)
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times: list[float] = []
    register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
    (with_evenstep if contender == "evenstep" else plain_loop)(job)
    assert len(times) == STEPS[job]
    print(f"\n{(times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)}")


def main(jobs: list[str], rounds: int) -> None:
    print("| Model | Plain loop, ms a step | evenstep | Speed: median (range) |\n|---|---|---|---|")
    for job in jobs:
        turns = [
            [float(last_line_of("-m", "benchmarks.small_models", job, one)) for one in ("plain", "evenstep")]
            for _ in range(rounds)
        ]
        plain, ours = (1000 * statistics.median(seconds) for seconds in zip(*turns))
        print(f"| {job} | {plain:.2f} | {ours:.2f} | {spread([a / b for a, b in turns])} |", flush=True)


if __name__ == "__main__" and sys.argv[1:2] and sys.argv[1] in STEPS:
    time_a_step(*sys.argv[1:])
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
