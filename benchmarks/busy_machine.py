"""The default job's step, alone and beside a program that keeps one core busy.

python -m benchmarks.busy_machine
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.rounds import last_line_of, spread
from benchmarks.workloads import WARM_UP


def seconds_a_step() -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--max_steps", 22, "--eval_share", 0, "--logging_steps", 1, "--output_dir", folder]
        last_line_of(Path(__file__).parents[1] / "train.py", *flags)
        lines = (Path(folder) / "log.jsonl").read_text().splitlines()[WARM_UP:]
    return statistics.mean(json.loads(line)["seconds"] for line in lines)


def beside_a_busy_program() -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return seconds_a_step()
        finally:
            other.kill()


if __name__ == "__main__":
    turns = [(seconds_a_step(), beside_a_busy_program()) for _ in range(3)]
    alone, beside = map(statistics.median, zip(*turns))
    print(f"Alone {alone:.3f} s, beside it {beside:.3f} s: {spread([b / a for a, b in turns])} the time")
