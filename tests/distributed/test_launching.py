"""The real launchers, with the files in accelerate_configs/."""

import os
import signal
import sys

import psutil
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from evenstep.storage import saved_steps
from tests.support import faults
from tests.support.jobs import EXACT, assert_same_run
from tests.support.launch import ROOT, finish, free_port, launcher, popen, shell, train, wait_until

KINDS = {"cpu": "NO", "single_gpu": "NO", "fsdp": "FSDP", "tpu": "XLA"}


@pytest.fixture(scope="module")
def flags(tiny):
    return [*tiny.job("language-model"), *EXACT, "--batch_size", 5, "--max_steps", 4]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *flags).ok()


@pytest.mark.parametrize("file", sorted(ROOT.glob("accelerate_configs/*")), ids=lambda file: file.stem)
def test_accelerate_loads_every_config(file):
    assert load_config_from_file(str(file)).distributed_type.value == KINDS.get(file.stem, "MULTI_GPU")


def test_multi_cpu_starts_as_many_processes_as_asked(flags, alone, tmp_path):
    launch = launcher("multi_cpu", "--num_processes", 3, "--main_process_port", free_port())
    run = shell(*launch, "train.py", *flags, "--output_dir", tmp_path, folder=tmp_path)
    assert_same_run(run, alone)
    assert run.output.count("3 x CPU") == 1 and "Warning" not in run.output, run.output


def test_two_machines_with_no_shared_cache_match_one_process(flags, alone, tmp_path):
    port = free_port()
    machines = [
        popen(
            *launcher("multi_node", "--machine_rank", rank, "--main_process_port", port),
            *("train.py", *flags, "--output_dir", tmp_path / "run"),
            env={"HF_DATASETS_CACHE": str(tmp_path / f"cache-{rank}")},
        )
        for rank in (0, 1)
    ]
    first, second = [finish(machine, tmp_path / "run") for machine in machines]
    assert_same_run(first, alone)
    assert "2 x CPU" in first.output and "Devices" not in second.ok().output


def start_endless(tiny, tmp_path, *launch):
    flags = [*tiny.job("pictures"), "--max_steps", 10**6, "--output_dir", tmp_path]
    process = popen(*launch, "--main_process_port", free_port(), "train.py", *flags)
    log = tmp_path / "log.jsonl"
    wait_until(lambda: process.poll() is not None or (log.exists() and log.stat().st_size))
    return process


@pytest.mark.parametrize("config", ["cpu", "multi_cpu"])
def test_a_signal_to_the_launcher_saves_even_with_loader_workers(tiny, tmp_path, config):
    process = start_endless(tiny, tmp_path, *launcher(config))
    process.send_signal(signal.SIGTERM)
    run = finish(process, timeout=60)
    assert run.status != 0 and saved_steps(tmp_path / "checkpoints"), run.output
    assert f"{config}.yaml" in run.output and run.output.count("train.py --resume --output_dir") == 1


def test_workers_end_when_their_launcher_is_killed(tiny, tmp_path):
    process = start_endless(tiny, tmp_path, *launcher("multi_cpu"))
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()

    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(workers) >= 2
    try:
        wait_until(lambda: all(map(has_ended, workers)), timeout=30)
    finally:
        for worker in workers:
            if not has_ended(worker):
                worker.kill()
        finish(process)


def test_a_launch_that_would_start_one_process_of_two_is_refused_once(flags, tmp_path):
    run = shell(
        "accelerate", "launch", "--cpu", "--num_processes", 2, "train.py", *flags, "--output_dir", tmp_path
    )
    assert run.status != 0 and run.output.count("accelerate_configs/multi_cpu.yaml") == 1, run.output


def test_processes_that_did_not_join_are_an_error(flags, tmp_path):
    train(tmp_path, *flags, processes=2, hooks=[faults.fail_to_join()]).refused("did not join one group")


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2}, "FSDP needs GPUs"),
    ],
)
def test_a_backend_that_is_not_supported_or_would_be_replaced_is_refused(flags, tmp_path, env, name):
    train(tmp_path, *flags, env=env, processes=2).refused(name)


def test_importing_evenstep_touches_no_device():
    code = (
        "import evenstep, evenstep.train, evenstep.eval;"
        "evenstep.gather_mean; import accelerate, torch;"
        "print(accelerate.PartialState._shared_state == {}, torch.cuda.is_initialized())"
    )
    assert shell(sys.executable, "-c", code).ok().output.split() == ["True", "False"]


GPUS = torch.cuda.device_count()


@pytest.mark.parametrize(
    "name", ["text-classification", "causal-lm", "seq2seq", "image-classification", "lora"]
)
@pytest.mark.parametrize(("config", "needed"), [("single_gpu", 1), ("multi_gpu", 2), ("fsdp", 2)])
def test_gpus_match_the_cpu(tiny, tmp_path, config, needed, name):
    if needed > GPUS:
        pytest.skip(f"needs {needed} GPU(s)")
    flags = [*tiny.job(name), *EXACT, "--batch_size", 5, "--max_steps", 4]
    run = on_gpus(config, tmp_path / "gpu", *flags)
    assert_same_run(run, train(tmp_path / "cpu", *flags).ok())
    assert torch.cuda.get_device_name() in run.output


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_a_gpu(flags, alone, tmp_path, precision):
    run = on_gpus("single_gpu", tmp_path, *flags, "--mixed_precision", precision).ok()
    assert run.steps[0]["loss"] == pytest.approx(alone.steps[0]["loss"], rel=0.05)
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}


def on_gpus(config, folder, *flags):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
    launch = launcher(config, "--main_process_port", free_port())
    return shell(
        *launch,
        "train.py",
        *flags,
        "--output_dir",
        folder,
        folder=folder,
        env={"CUDA_VISIBLE_DEVICES": visible},
    )
