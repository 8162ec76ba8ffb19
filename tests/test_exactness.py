"""The promise, for every task in this copy: `make test`. These hold after any correct edit.

Each recipe is run for a few steps, on its own data and with a tiny random model of its architecture. So
a new task is tested once it has a recipe, or a `sample`. For any other job:

    pytest tests/test_exactness.py --train-flags "--task my.py:Mine --train_data my.csv"
"""

import shlex

import pytest

from tests.support import faults
from tests.support.launch import train
from tests.support.recipes import JOBS, shrunk_job

SHORT = ("--max_steps", 3, "--logging_steps", 1, "--max_new_tokens", 4, "--report_to", "none")


def pytest_generate_tests(metafunc):
    own = metafunc.config.getoption("--train-flags")
    metafunc.parametrize("flags", ["own"] if own else JOBS, indirect=True, scope="module")


@pytest.fixture(scope="module")
def flags(request, tmp_path_factory):
    own = request.config.getoption("--train-flags")
    return [*(shlex.split(own) if own else shrunk_job(request.param, tmp_path_factory.mktemp("job"))), *SHORT]


def test_one_process_equals_two(flags, tmp_path):
    one, two = train(tmp_path / "one", *flags).ok(), train(tmp_path / "two", *flags, processes=2).ok()
    assert len(one.steps) == 3 and one.steps[0]["grad_norm"] > 0
    for key in ("loss", "grad_norm", "targets"):
        assert [line[key] for line in two.steps] == pytest.approx([line[key] for line in one.steps], rel=1e-4)
    assert two.metrics.get("loss") == pytest.approx(one.metrics.get("loss"), rel=1e-4)


def test_a_resumed_run_equals_an_unbroken_one(flags, tmp_path):
    unbroken = train(tmp_path / "unbroken", *flags).ok()
    stopped = train(tmp_path / "run", *flags, hooks=[faults.signal_at_first_update()])
    assert stopped.status == 143 and len(stopped.steps) == 1, stopped.output
    resumed = train(tmp_path / "run", *flags, "--resume").ok()
    assert [line["loss"] for line in resumed.steps] == [line["loss"] for line in unbroken.steps]
    assert (resumed.metrics, resumed.predictions) == (unbroken.metrics, unbroken.predictions)
