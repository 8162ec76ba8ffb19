"""DDP over NCCL and FSDP, through the real launchers."""

import os
import sys

import pytest
import torch

from tests.support import faults
from tests.support.jobs import EXACT, assert_same_run
from tests.support.launch import free_port, launcher, shell, train


def launched(config, ranks, device, folder, *flags):
    if device == "cpu" and config == "fsdp":  # Accelerate takes its FSDP path only on a GPU
        return train(folder, *flags, processes=ranks, hooks=[faults.fsdp_on_cpu()])
    if device == "cuda" and ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    command = launcher(config, "--num_processes", ranks, "--main_process_port", free_port())
    if (config, ranks) == ("multi_gpu", 1):  # accelerate launch would make no process group
        command = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
    env = {"CUDA_VISIBLE_DEVICES": visible * (device == "cuda"), "ACCELERATE_USE_CPU": str(device == "cpu")}
    run = shell(*command, "train.py", *flags, "--output_dir", folder, folder=folder, env=env).ok()
    assert f"{ranks} x {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}" in run.output
    return run


@pytest.fixture
def flags(tiny):
    cut = ["--batch_size", 5, "--max_micro_batch_size", 2]
    return [*tiny.job("language-model"), *EXACT, *cut, "--max_steps", 6, "--eval_steps", 3]


@pytest.mark.parametrize("config", ["multi_gpu", "fsdp"])
def test_one_rank_matches_the_cpu(flags, run, device, tmp_path, config):
    """NCCL with one rank, as DDP and as FSDP, against the CPU."""
    assert_same_run(launched(config, 1, device, tmp_path / "gpu", *flags), run("cpu", *flags, on="cpu"))


@pytest.mark.parametrize("config", ["multi_gpu", "fsdp"])
def test_two_ranks_match_the_cpu(flags, run, device, tmp_path, config):
    """NCCL with two ranks, as DDP and as FSDP, against the CPU."""
    assert_same_run(launched(config, 2, device, tmp_path / "gpu", *flags), run("cpu", *flags, on="cpu"))


def test_fsdp_in_bf16_matches_one_device(flags, run, device, tmp_path):
    """FSDP in bf16, on two ranks if there are two GPUs, against one device."""
    # A row at a time, since bf16 rounds each micro-batch's gradient.
    flags += ["--mixed_precision", "bf16", "--max_micro_batch_size", 1, "--batch_size", 2, "--max_steps", 1]
    ranks = min(2, max(1, torch.cuda.device_count()))
    assert_same_run(launched("fsdp", ranks, device, tmp_path / "fsdp", *flags), run("alone", *flags))
