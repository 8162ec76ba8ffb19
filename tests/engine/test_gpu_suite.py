"""make test-gpu itself, on a machine without a GPU."""

import sys

from tests.support.jobs import needs
from tests.support.launch import shell

MAKE = ("make", "test-gpu", f"PYTHON={sys.executable}")


def test_without_a_gpu_it_says_so_and_fails():
    run = shell(*MAKE)
    assert run.status != 0 and "finds no GPU" in run.output and "| Check |" not in run.output


def test_it_passes_on_the_cpu_and_ends_with_its_table():
    needs("causal-lm")
    # One case of each check. On a CPU, other tests have the rest.
    one_job = (
        "ARGS=-k 'causal-lm or adapters or packing or not (every_task or 16_bits or fast_path or fused)'"
    )
    table = shell(*MAKE, "ON=cpu", one_job, env={"OMP_NUM_THREADS": "1"}).ok().output.split("|---|---|\n")[1]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert len(rows) == 13 and all("passed" in row for row in rows) and "a toy GPT-2" in table
