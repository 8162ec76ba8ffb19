"""Memory that runs out, gradients that aren't finite, processes that fail and disks that fill."""

import re
import signal
import sys
import time
from unittest.mock import Mock

import pytest
import torch

from evenstep.engine.distributed.tensor_files import all_finite
from evenstep.engine.run_folder.checkpoints import verified
from evenstep.lib.storage import saved_steps
from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, assert_same_run, edit, line_job, write_rows
from tests.support.launch import finish, popen, read_lines, start, train, wait_until


@pytest.fixture(scope="module")
def flags(tiny):
    return [*tiny.job("language-model", 31), *EXACT, "--batch_size", 12, "--max_steps", 6]


@pytest.fixture(scope="module")
def healthy(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("healthy"), *flags).ok()


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(("processes", "most"), [(1, 4), (2, 4), (2, 12)])
def test_out_of_memory_on_one_process_leaves_the_gradient_unchanged(
    flags, healthy, tmp_path, processes, most, where
):
    hooks = [faults.out_of_memory(above=3, process=processes - 1, where=where), faults.memory_to_spare()]
    run = train(tmp_path, *flags, "--max_micro_batch_size", most, processes=processes, hooks=hooks)
    assert_same_run(run, healthy)
    assert f"Process {processes - 1} ran out of memory" in run.output
    assert f"rank {processes - 1} overlaps: True" not in run.output


def test_an_all_reduce_during_the_backward_pass_gives_the_same_bits_as_one_after_it(tiny, tmp_path):
    flags = [*tiny.job("coordinates-example", 30), "--max_steps", 3, "--max_micro_batch_size", 3]
    run = train(tmp_path / "during", *flags, processes=2, hooks=[faults.memory_to_spare()])
    assert_identical_weights(run, train(tmp_path / "after", *flags, processes=2).ok())
    assert re.findall(r"rank 0 overlaps: (\w+)", run.output) == ["False", "True", "True"]


def test_the_memory_limit_is_remembered_also_for_steps_that_were_planned_ahead(tiny, tmp_path):
    flags = [*tiny.job("coordinates-example", 40), "--max_steps", 10, "--dataloader_num_workers", 2]
    run = train(tmp_path, *flags, hooks=[faults.out_of_memory(above=4)]).ok()
    assert run.output.count("ran out of memory") == 1


@pytest.mark.parametrize(
    "hooks",
    [
        [faults.out_of_memory(above=0, process=0)],
        [faults.out_of_memory(above=0, process=0, where="backward")],
        [faults.fsdp_on_cpu(), faults.out_of_memory(above=1, process=0)],
    ],
    ids=["one example", "its backward pass", "under FSDP"],
)
def test_out_of_memory_past_mending_names_the_flag(flags, tmp_path, hooks):
    run = start("train.py", tmp_path, *flags, processes=2, hooks=hooks).wait(timeout=60)
    assert run.status != 0 and "--max_micro_batch_size" in run.output and "--max_length" in run.output


def test_a_gradient_that_is_not_finite_is_skipped_by_all(tiny, tmp_path):
    flags = [*tiny.job("pictures"), "--lr_scheduler_type", "constant", "--logging_steps", 1]
    flags += ["--virtual_devices", 2]  # or the second process would be idle
    run = train(
        tmp_path / "a", *flags, "--max_steps", 3, processes=2, hooks=[faults.nan_in_steps({3}, process=1)]
    )
    assert_identical_weights(run, train(tmp_path / "b", *flags, "--max_steps", 2, processes=2).ok())
    assert [line.get("skipped", False) for line in run.steps] == [False, False, True]
    assert "NaN" not in (run.folder / "log.jsonl").read_text()


def test_several_such_steps_in_a_row_stop_the_run(flags, tmp_path):
    hooks = [faults.nan_in_steps({2, *range(4, 99)}, process=1)]
    run = train(tmp_path, *flags, "--max_steps", 50, processes=2, hooks=hooks)
    assert run.status == 1 and run.output.count("not finite (NaN or infinite) in 5 steps in a row") == 1
    assert run.steps[-1]["step"] == 8 and not (tmp_path / "model").exists()


@pytest.mark.parametrize(("processes", "more"), [(1, []), (2, ["--streaming", "--num_train_epochs", 3])])
def test_a_row_whose_loss_is_not_finite_is_named_and_no_step_is_no_success(tmp_path, processes, more):
    flags, data = [*line_job(tmp_path), "--eval_share", 0, "--max_steps", 3, *more], tmp_path / "rows.jsonl"
    write_rows(data, [row | {"y": "nan"} if n == 16 else row for n, row in enumerate(read_lines(data))])
    run = train(tmp_path / "all", *flags, "--batch_size", 64, processes=processes)
    assert run.status == 1 and not (run.folder / "model").exists()
    assert f"not finite for {data}, line 17." in run.output.partition("Error: ")[2]
    assert (
        train(tmp_path / "one", *flags, processes=processes).ok().output.count(f"for {data}, line 17.") == 1
    )


@pytest.mark.parametrize("processes", [1, 2])
def test_a_tasks_stop_iteration_is_an_error_and_the_mended_task_resumes(tmp_path, processes):
    flags = [*line_job(tmp_path), "--batch_size", 2, "--max_steps", 9, "--save_steps", 1]
    fails = "rng and data['inputs'] == [1.004]"
    load = f"    def load(self, data, rng):\n        return next(iter([] if {fails} else [data]))\n\n"
    edit(tmp_path / "line.py", "    def loss(", f"{load}    def loss(")
    run = train(tmp_path / "run", *flags, "--dataloader_num_workers", 0, processes=processes, timeout=60)
    assert run.status == 1 and "in load" in run.output and "StopIteration" in run.output
    edit(tmp_path / "line.py", load, "")
    mended = train(tmp_path / "run", *flags).ok()
    assert "Resuming" in mended.output and len(mended.steps) == 9


def test_a_mistake_on_one_process_is_reported_without_a_long_wait(tmp_path):
    hooks = [
        faults.mistake_in_step(2, process=1),
        faults.replace("evenstep.lib.process.PATIENCE", 999),
    ]
    train(tmp_path / "run", *line_job(tmp_path), processes=2, hooks=hooks, timeout=60).refused(
        "planted mistake"
    )


def test_a_dead_peer_gets_one_short_message(tmp_path):
    hooks = [faults.signal_in_step(2, signal.SIGKILL, process=1)]
    output = train(tmp_path / "run", *line_job(tmp_path), processes=2, hooks=hooks).output
    assert output.count("Another process has died") == 1 and "Traceback" not in output


def test_a_stuck_loader_worker_does_not_keep_the_run_alive(tmp_path):
    flags = [*line_job(tmp_path), "--max_steps", 50, "--dataloader_num_workers", 1, "--ddp_timeout", 3]
    hooks = [
        faults.freeze_worker_in_batch(3),
        faults.replace("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 1),
    ]
    train(tmp_path / "a", *flags, hooks=hooks, timeout=60).refused("loader worker", "--ddp_timeout")
    assert train(tmp_path / "b", *flags, hooks=[*hooks, faults.signal_in_step(2)], timeout=60).status == 143


def test_weights_that_overflow_are_not_saved(flags, tmp_path):
    run = train(tmp_path, *flags, "--learning_rate", 3e38, "--weight_decay", 100, "--save_steps", 1)
    assert run.status == 1 and "no longer finite" in run.output and not saved_steps(tmp_path / "checkpoints")


def test_one_weight_that_overflows_is_found_at_the_end_of_a_large_tensor():
    weights, backend = [torch.zeros(0), torch.zeros(()), torch.zeros(3, 2**20)], Mock(to_save=torch.clone)
    assert all_finite(weights, backend)
    weights[-1][-1, -1] = torch.inf
    assert not all_finite(weights, backend)


@pytest.mark.parametrize(
    ("hooks", "shown"),
    [
        ([faults.raise_in_step(4, process=1)], "ZeroDivisionError: the planted error"),
        ([faults.signal_in_step(4, signal.SIGKILL, process=1)], ""),
        ([faults.disk_full_from_step(4)], "File too large"),
        ([faults.fsdp_on_cpu(), faults.disk_full_from_step(4)], "File too large"),
    ],
    ids=["raises", "dies", "full disk", "full disk under FSDP"],
)
def test_a_failure_ends_the_job_and_leaves_the_last_checkpoint(flags, healthy, tmp_path, hooks, shown):
    flags = [*flags, "--save_steps", 2, "--save_total_limit", 1]
    run = start("train.py", tmp_path, *flags, processes=2, hooks=hooks).wait(timeout=60)
    assert run.status != 0 and shown in run.output, run.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]
    assert verified(tmp_path / "checkpoints/step-2")["progress"]["step"] == 2
    assert_same_run(train(tmp_path, "--resume"), healthy)


def test_two_live_runs_cannot_share_a_folder(flags, tmp_path):
    flags = [*flags, "--max_steps", 5000, "--resume"]
    first = start("train.py", tmp_path, *flags, hooks=[faults.seconds_per_example([0.01])])
    try:
        wait_until((tmp_path / "log.jsonl").exists)
        train(tmp_path, *flags).refused("Another live run", "--output_dir")
    finally:
        first.processes[0].terminate()
    assert first.wait().status == 128 + signal.SIGTERM


def test_signals_that_arrive_a_second_apart_leave_one_whole_checkpoint(flags, tmp_path):
    group = start(
        "train.py",
        tmp_path,
        *flags,
        "--max_steps",
        5000,
        processes=2,
        hooks=[faults.seconds_per_example([0.1, 0.1])],
    )
    wait_until(lambda: (tmp_path / "log.jsonl").exists() and (tmp_path / "log.jsonl").stat().st_size)
    for process in reversed(group.processes):
        process.terminate()
        time.sleep(1)
    assert "To go on" in group.wait(timeout=60).output
    (step,) = saved_steps(tmp_path / "checkpoints")
    assert verified(tmp_path / f"checkpoints/step-{step}")


def test_a_mistake_is_reported_once_by_several_processes(tiny, tmp_path):
    held = write_rows(
        tmp_path / "held.jsonl", [{"text": "sun", "label": "red"}, {"text": "rain", "label": "mauve"}]
    )
    run = train(tmp_path / "run", *tiny.job("classifier"), "--eval_data", held, processes=3)
    run.refused("mauve", "line 2", "`blue`, `green` and `red`")
    assert not run.folder.exists()


POOL = """
import multiprocessing, os, signal, time
from concurrent.futures import ProcessPoolExecutor
from evenstep.lib import signals

def keep(barrier):
    global both
    both = barrier

def chip(rank):
    signal.signal(signal.SIGTERM, signals.relay)
    signals.requests.append(signals.StopRequest())
    both.wait()
    signals.end_with_peers()
    signal.raise_signal(signal.SIGTERM)  # with both alive, it only asks them to save
    os.write(1, f"noted {signals.requests[0].signal}\\n".encode())  # print's pieces could interleave
    time.sleep(1)
    both.wait()
    time.sleep(0 if rank else 600)
    os._exit(2)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context, keep, [context.Barrier(2)]) as pool:
        list(pool.map(chip, range(2)))
"""


def test_a_tpus_worker_does_not_wait_for_a_dead_one(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    run = finish(popen(sys.executable, tmp_path / "pool.py"), timeout=60)
    assert run.output.count("noted 15") == 2 and "BrokenProcessPool" in run.output
