"""kill -9 at random moments, many inside a save. Every resumed run must reach the unbroken one's weights.

python -m benchmarks.soak [--kills 50] [--seed 0]
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.jobs import Tiny, assert_identical_weights
from tests.support.launch import start, train, wait_until

STEPS = 24


def soak(kills: int, seed: int) -> Counter[str]:
    rng, counts = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        flags = [
            *Tiny(root).job("language-model", 37),
            "--max_steps",
            STEPS,
            "--learning_rate",
            0.01,
            "--resume",
        ]
        flags += ["--save_steps", 2, "--save_total_limit", 1, "--logging_steps", 1]
        unbroken = {count: train(root / f"whole-{count}", *flags, processes=count).ok() for count in (1, 2)}
        while counts["kills"] < kills:
            folder, processes = root / f"run-{counts['runs']}", 1 + counts["runs"] % 2
            for _ in range(min(3, kills - counts["kills"])):
                if kill_once(folder, flags, processes, rng):
                    counts["kills"] += 1
                    counts["inside a save"] += is_saving(folder)
            resumed = train(folder, *flags, processes=processes)
            assert_identical_weights(resumed, unbroken[processes])
            assert [line["step"] for line in resumed.steps] == list(range(1, STEPS + 1))
            assert "damaged" not in resumed.output
            counts["runs"] += 1
    return counts


def is_saving(folder: Path) -> bool:
    return any(folder.glob(".partial-*")) or any((folder / "checkpoints").glob(".partial-*"))


def kill_once(folder: Path, flags: list, processes: int, rng: random.Random) -> bool:
    """Whether the run was still alive to be killed."""
    config = folder / "config.yaml"
    written = config.stat().st_mtime_ns if config.exists() else 0
    group = start("train.py", folder, *flags, processes=processes)

    def has_ended() -> bool:
        return not group.processes[0].is_alive()

    wait_until(lambda: has_ended() or (config.exists() and config.stat().st_mtime_ns != written))
    time.sleep(rng.uniform(0, 0.4))
    if rng.random() < 0.5:
        wait_until(lambda: has_ended() or is_saving(folder))
        time.sleep(rng.uniform(0, 0.02))
    group.kill()
    result = group.wait()
    assert result.status in (0, -9) or processes > 1, result.output  # a peer may notice the loss first
    assert "damaged" not in result.output
    return result.status != 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    done = soak(**vars(parser.parse_args()))
    print(
        f"{done['kills']} kills, {done['inside a save']} of them inside a save, over {done['runs']} runs. "
        "Every run reached the unbroken run's weights, bit for bit."
    )
