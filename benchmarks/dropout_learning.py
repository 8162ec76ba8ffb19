"""Whether keyed dropout learns as well as torch's: held-out scores over several seeds.

    python -m benchmarks.dropout_learning --data FOLDER [--seeds 5]

FOLDER holds sst2/train_6920.tsv, sst2/dev.tsv and wikitext2/test.txt. The runs without dropout show how much
it matters for each job. It fails if keyed dropout is worse by more than twice the standard error.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from evenstep import train
from evenstep.lib.host import usable_cores

WAYS: dict[str, dict[str, Any]] = {
    "Keyed": {},
    "torch's": {"native_dropout": True},
    "No dropout": {"dropout": 0},
}


def make_jobs(data: Path, folder: Path) -> dict[str, dict[str, Any]]:
    """The language model is a GPT-2 of 2 layers, width 128 and 2,000 tokens, trained from scratch."""
    lines = [line for line in (data / "wikitext2/test.txt").read_text().splitlines() if line.strip()]
    for name, part in {"all": lines[:-300], "few": lines[:200], "held": lines[-300:]}.items():
        (folder / f"{name}.txt").write_text("\n".join(part))
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines[:-300], 2000, show_progress=False, special_tokens=["<end>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<end>").save_pretrained(
        folder / "gpt"
    )
    sizes = {"vocab_size": 2000, "n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 128}
    transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0).save_pretrained(folder / "gpt")

    bert = {"model": "google/bert_uncased_L-2_H-128_A-2", "batch_size": 32, "learning_rate": 2e-4}
    bert |= {"train_data": data / "sst2/train_6920.tsv", "eval_data": data / "sst2/dev.tsv"}
    gpt = {
        "task": "causal-lm",
        "model": folder / "gpt",
        "from_scratch": True,
        "eval_data": folder / "held.txt",
    }
    gpt |= {"block_size": 128, "learning_rate": 3e-3, "warmup_steps": 0.05}
    return {
        "SST-2": bert | {"num_train_epochs": 2},
        "WikiText-2": gpt | {"train_data": folder / "all.txt", "num_train_epochs": 2},
        "200 of its lines": gpt | {"train_data": folder / "few.txt", "num_train_epochs": 20},
    }


def metrics_of(flags: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return train.run(**flags, output_dir=folder, report_to=["none"]).metrics


def error_of(scores: list[float]) -> float:
    return statistics.stdev(scores) / math.sqrt(len(scores))


def main(data: Path, seeds: int) -> None:
    print(f"| Job | Score | {' | '.join(WAYS)} | Keyed less torch's |\n{'|---' * 6}|")
    is_worse, spawning = False, multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(usable_cores(), spawning, torch.set_num_threads, (1,)) as pool,
    ):
        for name, job in make_jobs(data, Path(folder)).items():
            started = [
                pool.map(metrics_of, [job | way | {"seed": n} for n in range(seeds)]) for way in WAYS.values()
            ]
            runs = list(map(list, started))
            for metric in (metric for metric in ("accuracy", "loss") if metric in runs[0][0]):
                scores = keyed, native, _ = [[run[metric] for run in way] for way in runs]
                gap = statistics.mean(keyed) - statistics.mean(native)
                error = math.hypot(error_of(keyed), error_of(native))
                is_worse |= (gap if metric == "loss" else -gap) > 2 * error
                cells = " | ".join(f"{statistics.mean(one):.3f} ± {error_of(one):.3f}" for one in scores)
                print(f"| {name} | {metric} | {cells} | {gap:+.3f} ± {error:.3f} |", flush=True)
    sys.exit(int(is_worse))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    main(**vars(parser.parse_args()))
