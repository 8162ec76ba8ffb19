"""evenstep against transformers' Trainer: the same model, rows, global batch, precision and threads.

    python -m benchmarks.speed --data FOLDER [--workloads sst2 ...] [--repeats 3] [--scale 1]

FOLDER holds sst2/train_67349.tsv, sst2/dev.tsv, wikitext2/test.txt and self_instruct/seed_tasks.jsonl.
Every run is a new process, and the contenders take turns. All of Trainer's settings are tried in the first
round; the later rounds repeat its defaults and those within a tenth of the fastest. Run it with nothing else
running.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from evenstep.config import Config
from evenstep.data.examples import Examples
from evenstep.data.global_batches import shuffled
from evenstep.data.sources import make_source
from evenstep.data.splits import encode, load_rows
from evenstep.fast.probing import stack_of
from evenstep.tasks import make_task
from evenstep.tasks.base import Conditions, Task
from evenstep.tasks.shared.next_token import targets_of

WARM_UP = 2  # steps; the optimizer's state is made in the first, and memory peaks only after it
HERE = Path(__file__).parent
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


@dataclass
class Workload:
    file: str
    flags: dict[str, Any]
    steps: int = 0
    """Timed steps, after the warm-up. 0 is an evaluation, of the first `rows` rows."""

    rows: int | None = None


GPT2 = {"task": "causal-lm", "model": "distilbert/distilgpt2", "max_length": 256}
SMOL = {"task": "chat", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 512, "lora": True}
WORKLOADS = {
    "sst2": Workload(
        "sst2/train_67349.tsv",
        {"task": "text-classification", "model": "distilbert/distilbert-base-uncased", "batch_size": 32},
        8,
    ),
    "wikitext": Workload("wikitext2/test.txt", GPT2, 3),
    "lora": Workload("self_instruct/seed_tasks.jsonl", SMOL, 2),
    "sst2-eval": Workload(
        "sst2/dev.tsv",
        {
            "task": "text-classification",
            "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        },
    ),
    "wikitext-eval": Workload("wikitext2/test.txt", GPT2, rows=400),
}


def write_inputs(workload: Workload, data: Path, folder: Path, scale: int) -> dict[str, Any]:
    """rows.jsonl for evenstep, and the very same examples, already encoded, for Trainer."""
    config = Config(train_data=str(data / workload.file), **workload.flags)
    task = make_task(config)
    rows = load_rows(task, make_source(task, "train"))
    if workload.steps:
        task.state = task.fit(rows.rows)
        # Rows that are one example each, so that both sides take the same number of steps.
        whole = encode(task, rows.take(shuffled(len(rows.rows), 0)[: 400 * scale]), "train")
        examples = whole.examples.with_targets()
        single = [row for row in examples.rows.tolist() if (whole.examples.rows == row).sum() == 1]
        rows = whole.take(
            torch.tensor(single[: (workload.steps * scale + WARM_UP) * config.batch_size]).numpy()
        )
    else:
        rows = rows.take(torch.arange(workload.rows or len(rows.rows)).numpy())
    examples = encode(task, rows, "train").examples
    with (folder / "rows.jsonl").open("w") as file:
        for row in rows.rows:
            if "messages" in row:
                row = {"messages": [*row["messages"], {"role": "assistant", "content": row["label"]}]}
            print(json.dumps({key: value for key, value in row.items() if key[0] != "_"}), file=file)

    def for_trainer(data: dict[str, Any]) -> dict[str, Any]:
        ids = data["input_ids"]
        labels = data.get("label", [id if target else -100 for id, target in zip(ids, targets_of(data))])
        return {"input_ids": ids, "labels": labels}

    order = shuffled(len(examples), config.seed, 0) if workload.steps else range(len(examples))
    encoded = [for_trainer(examples.data[index]) for index in order]
    warm_up = WARM_UP * config.batch_size if workload.steps else 0
    timed = examples.take(torch.tensor(order[warm_up:]).numpy())
    job = config.flat() | {"warm_up": encoded[:warm_up], "examples": encoded[warm_up:]}
    (folder / "job.json").write_text(json.dumps(job))

    passes = 2 if not workload.steps else 4 if config.lora else 6  # frozen weights need no gradient
    return {"tokens": timed.lengths.sum().item(), "flops": passes * multiplications(task, timed)}


def multiplications(task: Task, examples: Examples) -> int:
    """Of a forward pass that computes only what the loss needs. Attention is left out."""
    model: Any = task.build_model().eval()
    task.speed_up(model, Conditions(on_cpu=True))
    in_layers = sum(
        w.numel() for name, w in model.named_parameters() if w.ndim == 2 and re.search(r"\.\d+\.", name)
    )
    if hasattr(task, "first_token_linears"):
        at_targets = sum(
            stack_of(model).get_parameter(f"{n}.weight").numel() for n in task.first_token_linears
        )
        in_layers -= at_targets
    else:
        at_targets = model.get_output_embeddings().weight.numel()
    return in_layers * int(examples.lengths.sum()) + at_targets * int(examples.targets.sum())


def run(contender: str, workload: Workload, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        command = [str(HERE / "with_trainer.py"), str(folder / "job.json"), contender.split(" + ")[0], output]
        if contender == "evenstep":
            flags = [word for name, value in workload.flags.items() for word in (f"--{name}", str(value))]
            own = ["--num_train_epochs", "1", "--eval_share", "0", "--logging_steps", "1", "--train_data"]
            script, own = ("train.py", own) if workload.steps else ("eval.py", ["--eval_data"])
            command = [
                str(HERE.parent / script),
                *flags,
                "--output_dir",
                output,
                *own,
                str(folder / "rows.jsonl"),
            ]
        environment = (
            os.environ | {"PYTHONUNBUFFERED": "1"} | (KEEP_FREED_MEMORY if " + " in contender else {})
        )
        began, result, printed = time.perf_counter(), {}, ""
        command = [sys.executable, str(HERE / "with_peak_memory.py"), *command]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        ) as process:
            for line in process.stdout or ():
                printed += line
                if line.startswith("Rows"):
                    result["start-up"] = time.perf_counter() - began
                elif found := re.match(r"Scored .* in ([\d.]+) s(?:, with ([\d.]+)% padding)?", line):
                    result |= {"seconds": float(found[1]), "padding": float(found[2] or 0) / 100}
                elif line.startswith("MEASURED"):
                    result |= json.loads(line.removeprefix("MEASURED"))
        if process.returncode:
            sys.exit(f"{contender} failed:\n{printed}")
        if contender == "evenstep" and workload.steps:
            steps = [json.loads(line) for line in (Path(output) / "log.jsonl").read_text().splitlines()][
                WARM_UP:
            ]
            result |= {key: sum(step[key] for step in steps) for key in ("seconds", "padded_tokens")}
    return result


def matmul_rate() -> float:
    """The best floating-point operations a second that a large product reaches."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    side = 2048 if device.type == "cpu" else 8192
    matrix, times = torch.randn(side, side, device=device), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def compare(name: str, data: Path, repeats: int, scale: int) -> None:
    workload = WORKLOADS[name]
    tuned = (
        ["batch_rebalance 2", "batch_rebalance 4", "group_by_length"]
        if workload.steps
        else ["group_by_length"]
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        size, rates = write_inputs(workload, data, folder, scale), [matmul_rate()]
        results = {one: [run(one, workload, folder)] for one in ("evenstep", "defaults", *tuned)}
        first = {one: results[one][0]["seconds"] for one in tuned}
        leaders = [
            one for one in sorted(tuned, key=first.__getitem__) if first[one] < 1.1 * min(first.values())
        ]
        with_allocator = f"{leaders[0]} + allocator"
        results[with_allocator] = [run(with_allocator, workload, folder)]
        for _ in range(repeats - 1):
            rates.append(matmul_rate())
            for one in ("evenstep", "defaults", *leaders, with_allocator):
                results[one].append(run(one, workload, folder))
    rate = statistics.median(rates)

    def median(one: str, key: str) -> float:
        return statistics.median(result[key] for result in results[one])

    print(f"\n{name}: {size['tokens']:,} real tokens, matmul limit {rate / 1e9:.0f} GFLOP/s\n")
    print(
        "| Contender | Runs | Tokens/s (range) | evenstep's lead | Padding | Peak GB | Start-up s | Of the "
        "limit |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for one, runs in results.items():
        speeds, seconds = [size["tokens"] / result["seconds"] for result in runs], median(one, "seconds")
        padding = (
            runs[0]["padding"] if "padding" in runs[0] else 1 - size["tokens"] / median(one, "padded_tokens")
        )
        print(
            f"| {one} | {len(runs)} | {size['tokens'] / seconds:.0f} ({min(speeds):.0f}-{max(speeds):.0f}) "
            f"| {seconds / median('evenstep', 'seconds'):.2f}x | {padding:.0%} "
            f"| {median(one, 'peak') / 1e9:.2f} | {median(one, 'start-up'):.1f} | "
            f"{size['flops'] / seconds / rate:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="Multiplies the timed steps; use 10 on a GPU.")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(name, arguments.data, arguments.repeats, arguments.scale)


if __name__ == "__main__":
    main()
