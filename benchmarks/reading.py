"""The time and the memory that reading and encoding a CSV file take, at 100,000 and 1,000,000 rows.

python -m benchmarks.reading [--rows 100000 1000000]
"""

import argparse
import csv
import random
import tempfile
import threading
import time
from pathlib import Path

import datasets
import psutil

from evenstep.config import Config
from evenstep.data.splits import load_splits
from evenstep.tasks import make_task
from tests.support.launch import ROOT, Group


def own_memory() -> int:
    """Resident memory, less the mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(path: Path) -> None:
    datasets.config.HF_DATASETS_CACHE = path.parent
    task = make_task(
        Config("text-classification", train_data=str(path), model="google/bert_uncased_L-2_H-128_A-2")
    )
    assert task.max_length  # loads the tokenizer, which isn't part of the measurement
    peak = before = own_memory()

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, own_memory())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    seconds = []
    for _ in ("first", "cached"):
        began = time.perf_counter()
        rows = sum(len(split.rows) for split in load_splits(task) if split)
        seconds.append(time.perf_counter() - began)
    print(f"| {rows:,} | {seconds[0]:.1f} | {seconds[1]:.1f} | {(peak - before) / 1e6:.0f} |")


def main(rows: list[int]) -> None:
    words, rng = (ROOT / "src/evenstep/samples/notes.txt").read_text().split(), random.Random(0)
    print("| Rows | First run, s | From the cache, s | Memory grows by, MB |\n|---|---|---|---|")
    for count in rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.csv"
            with path.open("w", newline="") as file:
                csv.writer(file).writerow(["text", "label"])
                made = (
                    [" ".join(rng.choices(words, k=rng.randint(3, 25))), rng.choice("abc")]
                    for _ in range(count)
                )
                csv.writer(file).writerows(made)
            print(Group(measure, path).wait(1800).ok().output.splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    main(**vars(parser.parse_args()))
