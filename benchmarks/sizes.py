"""CPU time and peak memory on inputs that are large in one way, each in a process of its own.

python -m benchmarks.sizes [long-row] [many-labels] [long-log] [many-keys]
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.support.jobs import WORDS, sentence, write_rows
from tests.support.launch import shell

JOB = ["--model", "google/bert_uncased_L-2_H-128_A-2", "--max_steps", 1, "--resume"]


def at_rest(folder: Path, rng: random.Random, extra: Callable[[], dict] = dict) -> list:
    rows = [{"text": sentence(rng), "label": index % 2} | extra() for index in range(200)]
    return ["--train_data", write_rows(folder / "rows.jsonl", rows)]


def long_row(folder: Path, rng: random.Random) -> list:
    """One text of 20 MB, truncated to 512 tokens."""
    rows = [{"text": " ".join(rng.choices(WORDS, k=4_000_000))[:20_000_000], "label": 0}]
    return [*at_rest(folder, rng), "--eval_data", write_rows(folder / "long.jsonl", rows)]


def many_labels(folder: Path, rng: random.Random) -> list:
    """10,000 classes, three to a row, and 1,000 rows to evaluate. The untrained head predicts half of all."""
    names = [f"class {number}" for number in range(10_000)]
    rows = [{"text": sentence(rng), "labels": [name, *rng.sample(names, 2)]} for name in names]
    train, held = write_rows(folder / "train.jsonl", rows), write_rows(folder / "held.jsonl", rows[:1000])
    return ["--train_data", train, "--eval_data", held]


def long_log(folder: Path, rng: random.Random) -> list:
    """The last step of a run that has logged 100,000. The log and the step count are made up."""
    from evenstep.engine.run_folder.checkpoints import checksum_of

    flags, run, steps = at_rest(folder, rng), folder / "run", 100_000
    shell(sys.executable, "train.py", *JOB, *flags, "--output_dir", run).ok()
    entry = json.loads((run / "log.jsonl").read_text().splitlines()[0])
    write_rows(run / "log.jsonl", [entry | {"step": n + 1, "loss": rng.random()} for n in range(steps)])
    file = (run / "checkpoints/step-1").rename(run / f"checkpoints/step-{steps}") / "state.json"
    state = json.loads(file.read_text())
    state["progress"]["step"] = steps
    state["checksum"] = checksum_of({key: state[key] for key in state.keys() - {"format", "checksum"}})
    file.write_text(json.dumps(state))
    return [*flags, "--max_steps", steps + 1]


def many_keys(folder: Path, rng: random.Random) -> list:
    """200 rows, each with an unused object of 100 keys that no other row has."""
    return at_rest(folder, rng, lambda: {"extra": {f"key {rng.random()}": 1 for _ in range(100)}})


MEASURED = """
import sys, time
from evenstep.train import main

imports = time.process_time()
main(sys.argv[1:])
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(f"MEASURED {time.process_time() - imports:.1f} s | {imports:.1f} s | {peak / 1e6:,.0f} MB")
"""


if __name__ == "__main__":
    cases = {
        case.__name__.replace("_", "-"): case
        for case in (at_rest, long_row, many_labels, long_log, many_keys)
    }
    print("| Input | CPU time | and for imports | Peak memory |\n|---|---|---|---|")
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as temporary:
            flags = [*cases[name](Path(temporary), random.Random(0)), "--output_dir", Path(temporary, "run")]
            job = shell(sys.executable, "-c", MEASURED, *JOB, *flags, env={"HF_DATASETS_CACHE": temporary})
            print(f"| {name} | {job.ok().output.split('MEASURED')[1].strip()} |", flush=True)
