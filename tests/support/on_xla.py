"""Runs jobs on XLA's CPU device, in one launch of xla_jobs.py."""

import importlib.util
import json
import sys

import pytest

from tests.support.launch import ROOT, Result, launcher, shell

needs_xla = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: make test-xla"
)
ON_XLA = {"USE_TORCH_XLA": "1", "PYTHONPATH": f"{ROOT}:{ROOT}/src", "OMP_NUM_THREADS": "1"}


def on_xla(folder, jobs, replicas=1, launch=()):
    """`jobs` maps a name to a script and its flags."""
    listed = [[name, *map(str, [*job, "--output_dir", folder / name])] for name, job in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(listed))
    command = launcher("tpu", *launch, "tests/support/xla_jobs.py", folder / "jobs.json")
    if replicas > 1:
        command[:1] = [sys.executable, "-m", "tests.support.replicas", replicas]
    output = shell(*command, env=ON_XLA).ok().output
    assert f"{replicas} x XLA" in output
    return {name: Result(0, output, folder / name) for name in jobs}
