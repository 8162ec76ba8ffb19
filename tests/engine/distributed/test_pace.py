import pytest

from tests.support import faults
from tests.support.jobs import EXACT, assert_same_run
from tests.support.launch import train


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_process_is_named_and_balancing_leaves_the_gradient_unchanged(tiny, tmp_path, workers):
    flags = [*tiny.job("coordinates-example", 120), *EXACT, "--batch_size", 12, "--max_steps", 14]
    flags += ["--dataloader_num_workers", workers]
    slow = {"processes": 2, "hooks": [faults.seconds_per_example([0.002, 0.04])]}
    even = train(tmp_path / "even", *flags, **slow).ok()
    balanced = train(tmp_path / "balanced", *flags, "--balance", "speed", **slow)
    assert_same_run(balanced, even)
    assert even.output.count("waiting for process 1") == 1 and "--balance speed" in even.output
    assert "waiting" not in balanced.output
    assert min(line["seconds"] for line in balanced.steps[-4:]) < 6 * 0.04  # less than its even share takes
