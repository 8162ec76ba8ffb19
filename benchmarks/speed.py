"""evenstep against Trainer and TRL: the same model, rows, global batch, precision and threads.

    python -m benchmarks.speed WORKLOAD --data FOLDER [--repeats 3] [--scale 1] [--mixed_precision no]

FOLDER holds sst2/train_67349.tsv, sst2/dev.tsv, wikitext2/test.txt and self_instruct/seed_tasks.jsonl. TRL
comes with `pip install -e ".[benchmark]"`. Every run is a new process. All contenders run once, and then
evenstep and the fastest peer take turns. Run it with nothing else running.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.rounds import environment
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload, write_inputs

HERE = Path(__file__).parent
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def command_of(contender: str, workload: Workload, folder: Path, output: str) -> list[str]:
    if contender != "evenstep":
        return [str(HERE / "with_trainer.py"), str(folder / "job.json"), contender.split(" + ")[0], output]
    training = ["--num_train_epochs", "1", "--eval_share", "0", "--logging_steps", "1", "--train_data"]
    script, own = ("train.py", training) if workload.steps else ("eval.py", ["--eval_data"])
    return [
        str(HERE.parent / script),
        *workload.words,
        "--output_dir",
        output,
        *own,
        str(folder / "rows.jsonl"),
    ]


def run(contender: str, workload: Workload, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        variables = environment() | (KEEP_FREED_MEMORY if " + " in contender else {})
        began, result, printed = time.perf_counter(), {}, ""
        command = [sys.executable, str(HERE / "with_peak_memory.py")]
        command += command_of(contender, workload, folder, output)
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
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
            steps = list(map(json.loads, (Path(output) / "log.jsonl").read_text().splitlines()[WARM_UP:]))
            result |= {
                key: sum(step[key] for step in steps) for key in ("seconds", "tokens", "padded_tokens")
            }
    print(contender, result, file=sys.stderr, flush=True)
    return result


def matmul_rate(mixed_precision: str) -> float:
    """The best floating-point operations a second that a large product reaches."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    side = 2048 if device.type == "cpu" else 8192
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)
    matrix, times = torch.randn(side, side, device=device, dtype=dtype), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def compare(workload: str, data: Path, repeats: int, scale: int, mixed_precision: str) -> None:
    job, peers = WORKLOADS[workload], ["group_by_length"]
    job = replace(job, flags=job.flags | {"mixed_precision": mixed_precision})
    if job.steps:
        peers += ["batch_rebalance 2", "batch_rebalance 4"]
        peers += ["TRL padding_free"] if job.flags["task"] != "text-classification" else []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        size, rates = write_inputs(job, data, folder, scale), [matmul_rate(mixed_precision)]
        results = {one: [run(one, job, folder)] for one in ("defaults", *peers, "evenstep")}
        assert results["evenstep"][0].get("tokens", size["tokens"]) == size["tokens"], "it got other examples"
        best = min(peers, key=lambda peer: results[peer][0]["seconds"])
        results[f"{best} + allocator"] = [run(f"{best} + allocator", job, folder)]
        for _ in range(repeats - 1):
            rates.append(matmul_rate(mixed_precision))
            for one in (best, "evenstep"):
                results[one].append(run(one, job, folder))
    rate = statistics.median(rates)
    print(f"\n{workload}: {size['tokens']:,} real tokens, matmul limit {rate / 1e9:.0f} GFLOP/s\n")
    print_table({"evenstep": results["evenstep"]} | results, size["tokens"], size["flops"] / rate)


def print_table(results: dict[str, list[dict[str, float]]], tokens: int, least_seconds: float) -> None:
    """A machine's speed drifts, so a lead compares runs of one round. The other columns are the first's."""
    print("| Contender | Tokens/s | evenstep's lead | Padding | Peak GB | Start-up s | Of the limit |")
    print("|---" * 7 + "|")
    for one, runs in results.items():
        first = runs[0]
        leads = [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(runs, results["evenstep"])]
        spread = f" ({min(leads):.2f}-{max(leads):.2f})" if min(leads) < max(leads) else ""
        padding = first["padding"] if "padding" in first else 1 - tokens / first["padded_tokens"]
        print(
            f"| {one} | {tokens / first['seconds']:.0f} | {statistics.median(leads):.2f}x{spread} "
            f"| {padding:.0%} | {first['peak'] / 1e9:.2f} | {first['start-up']:.1f} "
            f"| {least_seconds / first['seconds']:.0%} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="Multiplies the timed steps; use 10 on a GPU.")
    parser.add_argument("--mixed_precision", choices=["no", "bf16", "fp16"], default="no")
    compare(**vars(parser.parse_args()))
