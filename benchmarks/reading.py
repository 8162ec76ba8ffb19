"""The time and the memory that reading and encoding a CSV file take, beside `load_dataset` and `map`.

python -m benchmarks.reading [--rows 200000 ...]
"""

import argparse
import csv
import os
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import psutil
import transformers

from evenstep.config import Config
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.building import make_task
from tests.support.launch import ROOT, Group

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def own_memory() -> int:
    """Resident memory, less the mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(path: Path) -> None:
    os.environ["HF_DATASETS_CACHE"] = str(path.parent)
    task = make_task(config := Config("text-classification", train_data=str(path), model=MODEL))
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
        load_splits(task, config)
        seconds.append(time.perf_counter() - began)
    print(seconds[0], seconds[1], (peak - before) / 1e6)


def measure_datasets(path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would wait for the network
    began = time.perf_counter()
    rows = datasets.load_dataset("csv", data_files=str(path), cache_dir=str(path.parent), split="train")
    rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    print(f"\n{time.perf_counter() - began}")


def figures(work: Callable[[Path], None], path: Path) -> list[float]:
    """From a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        output = Group(work, Path(shutil.copy(path, folder))).wait(1800).ok().output
    return list(map(float, output.splitlines()[-1].split()))


def main(rows: list[int]) -> None:
    words, rng = (ROOT / "src/evenstep/samples/notes.txt").read_text().split(), random.Random(0)
    print(
        "| Rows | First run, s | From the cache, s | Memory grows by, MB | `datasets`, s |"
        + "\n|"
        + "---|" * 5
    )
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
            turns = [figures(measure, path) + figures(measure_datasets, path) for _ in range(3)]
            print(f"| {count:,} | {' | '.join(f'{median:.1f}' for median in np.median(turns, axis=0))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000])
    main(**vars(parser.parse_args()))
