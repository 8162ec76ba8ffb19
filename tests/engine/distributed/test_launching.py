"""The real launchers, with the files in accelerate_configs/."""

import os
import re
import signal
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.commands.config.config_args import load_config_from_file

from evenstep.config import Config
from evenstep.engine.distributed import launching, settings
from evenstep.engine.distributed.launching import Launch
from evenstep.lib.storage import saved_steps
from tests.support import faults
from tests.support.jobs import EXACT, assert_same_run, edit, line_job
from tests.support.launch import ROOT, Group, finish, free_port, launcher, popen, shell, train, wait_until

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


def test_a_hang_up_saves_though_it_ends_the_launcher_at_once(tmp_path):
    flags, log = [*line_job(tmp_path), "--max_steps", 10**6], tmp_path / "run/log.jsonl"
    slowly = "__import__('time').sleep(2 * output.requires_grad) or torch.square"
    edit(tmp_path / "line.py", "torch.square", slowly)
    process = popen(*launcher("cpu"), "train.py", *flags, "--output_dir", log.parent)
    wait_until(lambda: process.poll() is not None or (log.exists() and log.stat().st_size))
    for one in (*psutil.Process(process.pid).children(recursive=True), process):  # as a terminal does
        one.send_signal(signal.SIGHUP)
    assert "Stopped by SIGHUP" in finish(process, timeout=60).output and saved_steps(
        log.parent / "checkpoints"
    )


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


@pytest.mark.parametrize(
    "env", [{"SLURM_NTASKS": 2}, {"SLURM_NTASKS": 2, "MASTER_ADDR": "127.0.0.1"}, {"PMI_SIZE": 2}]
)
def test_copies_that_srun_or_mpirun_started_are_refused(flags, tmp_path, env):
    train(tmp_path, *flags, env=env).refused(next(iter(env)), "accelerate launch")


def test_a_batch_script_that_reserved_several_tasks_may_run_one(flags, alone, tmp_path):
    assert_same_run(train(tmp_path, *flags, env={"SLURM_NTASKS": 4, "ENVIRONMENT": "BATCH"}), alone)


def test_a_gpu_that_torch_cannot_use_is_named_unless_the_cpu_was_asked_for(flags, tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    assert "NVIDIA's driver is installed" in train(tmp_path / "a", *flags, env=env).ok().output
    assert "NVIDIA" not in train(tmp_path / "b", *flags, env=env | {"ACCELERATE_USE_CPU": "true"}).ok().output


def print_tf32_of_two_jobs():
    for tf32 in (True, False):
        with Launch(Config(tf32=tf32)) as launch:
            launch.backend_for(Accelerator(cpu=True))
            print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
            assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_tf32_is_used_only_when_asked_for_also_in_convolutions():
    assert Group(print_tf32_of_two_jobs).wait().ok().output.split() == ["True", "True", "False", "False"]


def print_threads_beside_a_gpu():
    del os.environ["OMP_NUM_THREADS"]
    with Launch(Config()) as launch:
        print(launch.backend_for(Accelerator()).accelerator.device.type, torch.get_num_threads())


def test_the_process_of_a_gpu_gets_its_share_of_the_cores_to_build_and_probe_with():
    hooks = [
        faults.on_pretend_device(),
        faults.replace("evenstep.engine.distributed.settings.usable_cores", partial(int, 4)),
    ]
    run = Group(print_threads_beside_a_gpu, hooks=hooks, env={"LOCAL_WORLD_SIZE": 2}).wait().ok()
    assert run.output.split() == ["pretend", "2"]


@pytest.mark.parametrize(
    ("precision", "has_bf16", "advice"),
    [("bf16", False, "fp16"), ("no", True, "bf16"), ("bf16", True, None), ("no", False, None)],
)
def test_a_gpu_is_told_the_precision_that_suits_it(monkeypatch, precision, has_bf16, advice):
    said = []
    monkeypatch.setattr(launching, "logger", SimpleNamespace(info=said.append, warning=said.append))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    launching.advise_on_precision(precision, tf32=False)
    assert re.findall(r"--mixed_precision (\w+)", " ".join(said)) == ([advice] if advice else [])


def print_threads_on_a_tpu():
    os.environ.pop("OMP_NUM_THREADS")
    os.environ["PJRT_LOCAL_PROCESS_COUNT"] = "8"
    settings.usable_cores = lambda: 24
    with settings.dividing_cores():
        print(torch.get_num_threads())


def test_a_tpus_processes_share_the_cores():
    assert Group(print_threads_on_a_tpu).wait().ok().output.split() == ["3"]
