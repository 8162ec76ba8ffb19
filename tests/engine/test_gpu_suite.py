"""make test-gpu itself, on a machine without a GPU."""

import shlex
import shutil
import sys
from importlib import metadata

import torch

from tests.engine.gpu.timing import Stopwatch
from tests.support.checkout import replace_in
from tests.support.jobs import needs
from tests.support.launch import ROOT, shell

MAKE = ("make", "test-gpu", f"PYTHON={sys.executable}")
SCRIPT = "tests/engine/gpu/run.py"


def test_one_message_names_all_that_is_missing_or_too_old_and_the_command_for_it(tmp_path):
    shutil.copytree(ROOT / "tests/engine/gpu", tmp_path / "tests/engine/gpu")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    replace_in(tmp_path / "pyproject.toml", '"torch>=', '"not-installed>=1", "numpy>=999", "torch>=')
    run = shell(sys.executable, tmp_path / SCRIPT)
    run.refused("not-installed>=1: missing", f"numpy>=999: found {metadata.version('numpy')}")
    command = shlex.split(run.output.split("To install them:\n")[1].splitlines()[0])
    assert command == [sys.executable, "-m", "pip", "install", "not-installed>=1", "numpy>=999"]


def test_a_python_with_no_packages_gets_that_message_too():
    shell(sys.executable, "-I", "-S", SCRIPT).refused("torch>=", "seqeval>=", "pytest>=", "--no-index")


def test_the_stopwatch_waits_for_the_device_only_around_the_timed_steps(monkeypatch):
    watch, waits = Stopwatch("cpu", warm_up=2, steps=5), []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: waits.append(watch.step))
    for _ in range(5):
        watch.on_step_end()
    assert waits == [2, 5]


def test_without_a_gpu_it_says_so_and_fails():
    run = shell(*MAKE)
    assert run.status != 0 and "finds no GPU" in run.output and "| Check |" not in run.output


def test_it_passes_on_the_cpu_and_ends_with_its_table():
    needs("causal-lm")
    # One case of each check. On a CPU, other tests have the rest.
    several = "every_task or 16_bits or fast_path or fused or (speed and (long or Llama))"
    one_job = f"ARGS=-k 'causal-lm or adapters or packing or not ({several})'"
    table = shell(*MAKE, "ON=cpu", one_job, env={"OMP_NUM_THREADS": "1"}).ok().output.split("|---|---|\n")[1]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert len(rows) == 14 and all("passed" in row for row in rows) and "a toy GPT-2" in table
