"""The sbatch script, with stand-ins for Slurm's two commands and two real launchers on loopback."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from evenstep.lib.storage import saved_steps
from tests.support.launch import finish, free_port, popen, wait_until

SRUN = """#!/bin/bash
echo "srun $2"
shift 2
echo "grace $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
SLURM_NODEID=1 "$@" & other=$!
SLURM_NODEID=0 "$@"; status=$?
wait $other; exit $status
"""
SCONTROL = """#!/bin/bash
[ "$1" = show ] && echo 127.0.0.1 || echo "scontrol $*"
"""


@pytest.mark.skipif(not shutil.which("pkill"), reason="needs pkill")
def test_the_warning_signal_saves_and_requeues(tiny, tmp_path):
    for name, script in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "two", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    env |= {"SLURM_CPUS_PER_TASK": "3", "RUN": str(tmp_path / "unused"), "PORT": str(free_port())}
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = [*tiny.job("language-model"), "--max_steps", 10**6, "--output_dir", tmp_path / "run"]
    job = popen("bash", "slurm/train.sbatch", *flags, env=env)
    log = tmp_path / "run/log.jsonl"
    wait_until(lambda: job.poll() is not None or (log.exists() and log.stat().st_size))
    job.send_signal(signal.SIGUSR1)
    run = finish(job, timeout=90)
    assert "Stopped by SIGUSR1" in run.output and "scontrol requeue 7" in run.output, run.output
    assert run.status != 0 and saved_steps(tmp_path / "run/checkpoints")
    assert "srun --cpus-per-task=3" in run.output
    assert "grace 300" in run.output and not (tmp_path / "unused").exists()
