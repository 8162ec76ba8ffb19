"""Real processes, joined by gloo on loopback, without paying for the imports at every start.

They are forked from a server that has imported the libraries, and get the environment that torchrun gives.
`shell` runs a real command, for the tests of the launchers themselves.
"""

import gc
import importlib
import json
import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import wait
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preloaded"])


def free_port():
    """A connection that has just ended keeps the system from giving its port to another test for a minute.

    A server that asks for it by number still gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


@dataclass
class Result:
    status: int
    output: str
    folder: Path | None = None

    def ok(self):
        assert self.status == 0, self.output
        return self

    def refused(self, *words):
        """Exit 2 with one message, which holds these words, and no traceback."""
        assert self.status == 2, self.output
        assert (
            len(re.findall(r"^Error: ", self.output, re.MULTILINE)) == 1 and "Traceback" not in self.output
        ), self.output
        message = self.output[self.output.index("Error: ") :]
        assert all(str(word) in message for word in words), self.output
        return self

    @property
    def log(self):
        return read_lines(self.folder / "log.jsonl")

    @property
    def steps(self):
        return [line for line in self.log if "loss" in line]

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())

    @property
    def predictions(self):
        return read_lines(self.folder / "predictions.jsonl")

    @property
    def weights(self):
        from safetensors.torch import load_file

        (file,) = (self.folder / "model").glob("*.safetensors")
        return load_file(file)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def enter(environment, log, cwd, hooks, work, arguments):
    os.environ.update(environment)
    os.chdir(cwd)
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
        # One write for each line, also under PYTHONUNBUFFERED, or two ranks' lines could mix.
        stream.reconfigure(line_buffering=True, write_through=False)
    import torch

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    gc.unfreeze = lambda: None  # or the collection at a run's end would walk all of the server's imports
    for hook in hooks:
        hook()
    work(*arguments)


def run_script(script, *argv):
    sys.argv = [script, *argv]
    runpy.run_path(script, run_name="__main__")


def run_main(script, *argv):
    """As the TPU launcher and a notebook do it. The module is the one that faults.py patches."""
    # Tests of numbers skip the charts, a third of a tiny run. An edited checkout has its own, and draws.
    if ("--report_to", "none") in pairwise(argv):
        importlib.import_module("tests.support.preloaded").report.draw_charts = lambda log: []
    importlib.import_module(f"evenstep.{script}").main(argv)


class Group:
    """`hooks` are called in each process first; see faults.py."""

    def __init__(self, work, *arguments, processes=1, hooks=(), env=None, cwd=ROOT, folder=None):
        self.log, self.folder = tempfile.NamedTemporaryFile("r"), folder  # noqa: SIM115
        shared = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1"}
        shared["MASTER_PORT"] = free_port()
        self.processes = []
        for rank in range(processes):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            own = {
                name: str(value)
                for name, value in (ON_CPU | {"OMP_NUM_THREADS": 1} | own | (env or {})).items()
            }
            self.processes.append(
                context.Process(target=enter, args=(own, self.log.name, cwd, hooks, work, arguments))
            )
            self.processes[-1].start()

    def wait(self, timeout=180):
        """As torchrun does: after the first failure, the others get SIGTERM."""
        deadline, status, running = time.monotonic() + timeout, 0, list(self.processes)
        while running:
            if not wait([process.sentinel for process in running], max(0, deadline - time.monotonic())):
                self.kill()
                raise TimeoutError(self.log.read())
            for process in [process for process in running if process.exitcode is not None]:
                running.remove(process)
                status = status or process.exitcode
            for process in running if status else ():
                process.terminate()
        with self.log:
            return Result(status, self.log.read(), self.folder)

    def kill(self):
        for process in self.processes:
            process.kill()


def start(script, folder, *flags, **options):
    argv = [str(flag) for flag in (*flags, "--output_dir", folder)]
    return Group(run_main, script.removesuffix(".py"), *argv, folder=Path(folder), **options)


def train(folder, *flags, timeout=180, **options):
    return start("train.py", folder, *flags, **options).wait(timeout)


def evaluate(folder, *flags, timeout=180, **options):
    return start("eval.py", folder, *flags, **options).wait(timeout)


def popen(*command, env=None, cwd=ROOT):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | ON_CPU | {"PATH": path, "PYTHONUNBUFFERED": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, folder=None, timeout=400):
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        for started in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.Error):
                started.kill()
        raise TimeoutError(expired.output) from None  # not read to its end, which an orphan could hold open
    return Result(process.returncode, output, folder)


def shell(*command, folder=None, **options):
    return finish(popen(*command, **options), folder)


def launcher(config, *flags):
    return ["accelerate", "launch", "--config_file", ROOT / f"accelerate_configs/{config}.yaml", *flags]


def launch_from_a_notebook(flags, processes):
    from accelerate import notebook_launcher
    from evenstep.train import main

    sys.modules.pop("bitsandbytes", None)  # which it refuses, and only the fork server has imported
    notebook_launcher(main, (flags,), num_processes=processes, use_port=str(free_port()))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
