"""Runs that releases stored. See tests/fixtures/README.md."""

import shutil

import pytest
import torch

from tests.support.jobs import assert_same_predictions, assert_same_steps, needs
from tests.support.launch import ROOT, Result, evaluate, train

RUNS = {
    "1a8dc90/classifier": "text-classification",
    "1a8dc90/lora": "text-classification",
    "5356fcb/classifier": "text-classification",
    "5356fcb/regression": "text-classification",
    "5356fcb/flags": "text-classification",
    "5356fcb/lora": "chat",
    "5356fcb/blocks": "causal-lm",
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/releases", tmp_path / "releases")


def assert_scored_as(run, then):
    """A later release may add keys."""
    assert {name: run.metrics[name] for name in then.metrics} == pytest.approx(then.metrics, rel=1e-4)
    for line, expected in zip(run.predictions, then.predictions, strict=True):
        for key in expected.keys() - {"probability"}:
            value = expected[key]
            assert line[key] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_scores_as_it_did(stored, name):
    needs(RUNS[name])
    scored = evaluate(stored / "out", "--model", f"{name}-finished", cwd=stored).ok()
    assert_scored_as(scored, Result(0, "", stored / f"{name}-finished"))


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_as_its_release_would_have_ended_it(stored, name):
    needs(RUNS[name])
    then = Result(0, "", stored / f"{name}-finished")
    resumed = train(stored / f"{name}-stopped", "--resume", cwd=stored).ok()
    assert "step-2" in resumed.output
    assert_same_steps(resumed, then)
    torch.testing.assert_close(resumed.weights, then.weights, atol=1e-5, rtol=0)
    assert_scored_as(resumed, then)
    # What it has stored now leads to the same rows and labels again.
    assert_same_predictions(evaluate(stored / "out", "--model", resumed.folder, cwd=stored).ok(), resumed)
    assert train(resumed.folder, "--resume", "--max_steps", 5, cwd=stored).ok().steps[-1]["step"] == 5
