"""Runs that are killed at random moments and resumed, for a test and for benchmarks/soak.py."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.support.jobs import Tiny, assert_identical_weights
from tests.support.launch import start, train, wait_until

STEPS = 24


def soak(kills, seed):
    """Three kills to a run, on 1, 2 and 3 processes in turn. Every other kill aims at a save."""
    rng, counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        flags = [*Tiny(root).job("language-model", 37), "--max_steps", STEPS, "--learning_rate", 0.01]
        flags += ["--save_steps", 2, "--save_total_limit", 1, "--logging_steps", 1, "--resume"]
        unbroken = cache(lambda count: train(root / f"whole-{count}", *flags, processes=count).ok())
        while counts["kills"] < kills:
            folder, processes = root / f"run-{counts['runs']}", 1 + counts["runs"] % 3
            for _ in range(min(3, kills - counts["kills"])):
                began = time.time()
                if kill_once(folder, flags, processes, rng, in_a_save=counts["kills"] % 2 == 0):
                    counts["kills"] += 1
                    counts["inside a save"] += is_saving(folder, began)
            resumed = train(folder, *flags, processes=processes)
            assert_identical_weights(resumed, unbroken(processes))
            assert [line["step"] for line in resumed.steps] == list(range(1, STEPS + 1))
            assert "damaged" not in resumed.output
            counts["runs"] += 1
    return counts


def is_saving(folder, since):
    """What an earlier kill left doesn't count."""
    with suppress(FileNotFoundError):
        unfinished = (*folder.glob(".partial-results"), *folder.glob("checkpoints/.partial-*"))
        return any(path.stat().st_ctime > since for path in unfinished)
    return False


def kill_once(folder, flags, processes, rng, in_a_save):
    """Whether the run was still alive to be killed."""
    config, began = folder / "config.yaml", time.time()
    group = start("train.py", folder, *flags, processes=processes)
    main = group.processes[0]

    def is_held_in_a_save():
        """The main process stands still for the second look, so that its save can't end before the kill."""
        if is_saving(folder, began):
            time.sleep(rng.uniform(0, 0.02))
            with suppress(ProcessLookupError):
                os.kill(main.pid, signal.SIGSTOP)
                time.sleep(0.02)
                return is_saving(folder, began) or os.kill(main.pid, signal.SIGCONT)
        return False

    wait_until(lambda: not main.is_alive() or (config.exists() and config.stat().st_mtime > began))
    time.sleep(rng.uniform(0, 0.4))
    wait_until(lambda: not (in_a_save and main.is_alive()) or is_held_in_a_save())
    group.kill()
    result = group.wait()
    assert result.status in (0, -9) or processes > 1, result.output  # a peer may notice the loss first
    assert "damaged" not in result.output
    return result.status != 0
