"""evenstep.train.run and evenstep.eval.run."""

import json
import multiprocessing
import os
import re
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from evenstep.eval import run as evaluate
from evenstep.train import main, run

from evenstep import UserError, tasks
from evenstep.cli.task_classes import name_of
from tests.support import faults
from tests.support.jobs import needs
from tests.support.launch import Group, free_port, launcher, run_script, shell

LINE = """
import torch
from evenstep import DatasetTask
from slope import SLOPE

class Line(DatasetTask):
    criterion = torch.nn.MSELoss()
    def datasets(self): return [(x, SLOPE * x + 1) for x in torch.randn(20, 1)], None
    def build_model(self): return torch.nn.Linear(1, 1)
"""
SWEEP = """
from evenstep.train import run
if __name__ == "__main__":
    for rate in (0.01, 0.1):
        result = run(task=Line, learning_rate=rate, report_to="none")
        print(f"swept {rate} {result.metrics['loss']:.4f}\\n", end="")
"""


@pytest.fixture
def line(tmp_path):
    (tmp_path / "slope.py").write_text("SLOPE = 2")
    (tmp_path / "line.py").write_text(LINE)
    return tmp_path / "line.py"


def in_a_process(work, line):
    return Group(work, line, cwd=line.parent).wait().ok()


def edit_between_runs(file):
    def loss():
        result = run(task=f"{file}:Line", learning_rate=np.float64(0.01), max_steps=2, report_to=("none",))
        assert result.metrics == json.loads((result.folder / "metrics.json").read_text())
        assert evaluate(model=result.folder).metrics == result.metrics
        return result.metrics["loss"]

    first = loss()
    assert loss() == first
    file.write_text(LINE.replace("x + 1", "x + 5"))
    second = loss()
    file.with_name("slope.py").write_text("SLOPE = 7")
    assert len({first, second, loss()}) == 3
    main(["--task", f"{file}:Line", "--learning_rate", 1e-3, "--max_steps", 1])


def test_each_run_reads_the_tasks_file_and_its_neighbours_afresh(line):
    in_a_process(edit_between_runs, line)


def run_two_folders(file):
    other = file.parent / "other"
    other.mkdir()
    (other / "line.py").write_text(LINE)
    (other / "slope.py").write_text("SLOPE = 7")
    for task, slope in [(file, 2), (other / "line.py", 7), (file, 2)]:
        run(task=f"{task}:Line", check=True)
        assert slope == sys.modules["slope"].SLOPE


def test_a_task_never_gets_the_neighbours_of_the_task_before_it(line):
    in_a_process(run_two_folders, line)


def give_classes(file):
    sys.path.append(str(file.parent))
    from line import Line

    class Local(Line):
        def loss(self, output, batch):
            if self.config.max_steps == 9 and output.requires_grad:
                raise UserError("mine")
            return super().loss(output, batch)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(UserError, match="mine"):
        run(task=Local, max_steps=9)
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(UserError, match="Did you mean --batch_size"):
        run(task=Local, bach_size=2)
    with pytest.raises(UserError, match="must derive from"):
        run(task=dict)
    assert run(task=Local, check=True).folder is None

    local, filed = run(task=Local, max_steps=2), run(task=Line, max_steps=2)
    assert evaluate(model=filed.folder).metrics == filed.metrics == local.metrics
    with pytest.raises(UserError, match=r"run\(task=Local"):
        evaluate(model=local.folder)
    assert evaluate(model=local.folder, task=Local).metrics == local.metrics
    assert run(task=Local, output_dir=local.folder, resume=True) == local
    assert run(task=Local, output_dir=local.folder, resume=True, max_steps=3).metrics != local.metrics

    file.write_text(LINE + "from evenstep.train import run\nrun(task=Line)")
    with pytest.raises(UserError, match="__main__"):
        evaluate(model=filed.folder)


def test_a_task_may_be_a_class_and_a_mistake_raises(line):
    in_a_process(give_classes, line)


def test_a_sweep_under_the_launcher_gives_every_process_the_results_of_one(line):
    def swept(result):
        return sorted(re.findall(r"^swept .*", result.ok().output, re.MULTILINE))

    line.write_text(LINE.replace("from slope import SLOPE", "SLOPE = 2") + SWEEP)
    alone = swept(Group(run_script, str(line), cwd=line.parent).wait())
    both = swept(shell(*launcher("multi_cpu", "--num_processes", 2, line), cwd=line.parent))
    assert len(alone) == 2 and both == sorted(2 * alone)


def test_the_built_in_classes_are_imported_by_name():
    needs("causal-lm")
    assert name_of(tasks.CausalLM) == "causal-lm" and issubclass(tasks.CausalLM, tasks.TextTask)
    assert not hasattr(tasks, "Absent")


def process_wide_settings():
    cuda = torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.allow_tf32
    of_transformers = (
        transformers.AttentionInterface()["sdpa"],
        transformers.logging.is_progress_bar_enabled(),
    )
    return (
        *cuda,
        *of_transformers,
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        dict(os.environ),
    )


def run_between_other_work(flags):
    os.environ.pop("OMP_NUM_THREADS")
    os.environ["LOCAL_WORLD_SIZE"] = "2"  # so that a run divides the cores
    torch.set_num_threads(3)
    torch.set_float32_matmul_precision("medium")
    before = process_wide_settings()
    for own in ({"tf32": True}, {}, {"freeze": ["absent"]}):
        with suppress(*[UserError] * ("freeze" in own)):
            run(max_steps=1, report_to="none", **flags, **own)
        assert process_wide_settings() == before, own


def test_nothing_that_a_run_sets_for_the_process_outlives_it(tiny, tmp_path):
    words = list(map(str, tiny.job("language-model")))
    flags = {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2])}
    Group(run_between_other_work, flags, cwd=tmp_path).wait().ok()


def as_a_chip(rank, port, file):
    """With its errors caught by a pool, as under torch_xla. A TPU's collective waits for ever."""
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": 2,
        "RANK": rank,
        "LOCAL_RANK": rank,
    }
    os.environ.update({name: str(value) for name, value in meeting.items()})
    faults.mistake_in_step(2, process=1)()
    faults.before_step(lambda step, _: step == 2 and rank == 0 and time.sleep(600))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run, task=f"{file}:Line", max_steps=3, report_to="none").result()


def run_in_a_pool(file):
    with (
        pytest.raises(BrokenProcessPool),
        ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool,
    ):
        list(pool.map(partial(as_a_chip, port=free_port(), file=file), range(2)))


def test_an_error_in_one_process_of_a_pool_ends_them_all_with_its_message(line):
    assert "Error: the planted mistake" in Group(run_in_a_pool, line, cwd=line.parent).wait(60).ok().output
