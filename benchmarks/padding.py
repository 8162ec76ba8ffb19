"""How much of XLA's work is padding, and how often it compiles, in 200 steps on one chip.

    make install-xla
    export PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1
    ~/.cache/evenstep/xla-venv/bin/python -m benchmarks.padding --data FOLDER

FOLDER is as for benchmarks.speed. Neither figure depends on the device, so XLA's CPU device stands in for a
TPU. To be quick on it, each model is shrunk to one thin layer, but is planned for as if it were whole.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch_xla.debug import metrics

import train
from benchmarks.workloads import WORKLOADS
from evenstep.engine.batching import limits
from evenstep.engine.model.module import TaskModule

STEPS = 200
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "SST-2, 64 examples": ("sst2", {"batch_size": 64}),
    "WikiText-2 paragraphs, 8 examples, length 256": ("wikitext", {}),
    "WikiText-2 paragraphs, 8 examples, length 1,024": ("wikitext", {"max_length": 1024}),
    "SST-2, not packed": ("sst2", {"batch_size": 64, "fast_paths": False}),
    "WikiText-2, length 256, not packed": ("wikitext", {"fast_paths": False}),
}


def measure(data: Path, name: str, flags: dict[str, Any], folder: Path) -> str:
    flags = WORKLOADS[name].flags | flags
    config = transformers.AutoConfig.from_pretrained(flags["model"])
    auto = transformers.AutoModelForCausalLM if flags["task"] == "causal-lm" else transformers.AutoModel
    with torch.device("meta"):
        whole = auto.from_config(config)
    config.update({"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "hidden_dim": 16})
    for part in (config, transformers.AutoTokenizer.from_pretrained(flags["model"])):
        part.save_pretrained(folder / "model")
    flags |= {"model": folder / "model", "from_scratch": True, "train_data": data / WORKLOADS[name].file}

    weights, fit = limits.count_weights(whole), limits.tokens_that_fit
    with (
        mock.patch.object(limits, "count_weights", lambda model: weights),
        mock.patch.object(
            limits,
            "tokens_that_fit",
            lambda module, *rest: fit(TaskModule(module.task, whole, module.build_again), *rest),
        ),
    ):
        train.run(**flags, max_steps=STEPS, logging_steps=1, eval_share=0, output_dir=folder / "run")
    steps = [json.loads(line) for line in (folder / "run/log.jsonl").read_text().splitlines()]
    padding = 1 - sum(step["tokens"] for step in steps) / sum(step["padded_tokens"] for step in steps)
    return f"{padding:.1%} | {metrics.metric_data('CompileTime')[0]}"


def main(data: Path, only: str, native_dropout: bool) -> None:
    lines = ["| Workload | Padding | Compiles |", "|---|---|---|"]
    for title in [title for title in JOBS if only in title]:
        # In a new process, which has compiled nothing yet.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool, tempfile.TemporaryDirectory() as folder:
            name, flags = JOBS[title][0], JOBS[title][1] | {"native_dropout": native_dropout}
            lines.append(f"| {title} | {pool.submit(measure, data, name, flags, Path(folder)).result()} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="")
    parser.add_argument("--native_dropout", action="store_true")
    main(**vars(parser.parse_args()))
