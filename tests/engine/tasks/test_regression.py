"""A regression learns at any scale, and all that leaves the run is in the file's units."""

import numpy as np
import pytest
import torch

from tests.support.checkout import loaded_by_card
from tests.support.jobs import EXACT, WORDS, assert_same_run, needs, write_rows
from tests.support.launch import evaluate, train

SIZES = np.random.RandomState(0).randn(len(WORDS))


@pytest.fixture
def fit(tiny, tmp_path):
    def fit(name, targets, *flags, model="bert", **options):
        rows = [{"text": word, "label": target} for word, target in zip(WORDS, targets.tolist())]
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        job = ["--task", needs("text-classification"), "--model", tiny.model(model), "--max_steps", 6]
        both = ["--train_data", data, "--eval_data", data, "--problem_type", "regression"]
        return train(tmp_path / name, *job, *both, *EXACT, *flags, **options)

    return fit


def predicted(run):
    return np.array([line["prediction"] for line in run.ok().predictions])


@pytest.mark.parametrize(("scale", "shift"), [(300, 600), (1e-4, 0), (1e6, -3e6), (2, 1990)])
def test_the_units_change_nothing_but_the_predictions_units(fit, scale, shift):
    unit, scaled = fit("unit", SIZES).ok(), fit("scaled", SIZES * scale + shift).ok()
    assert (predicted(scaled) - shift) / scale == pytest.approx(predicted(unit), abs=1e-3)
    assert scaled.metrics["loss"] == pytest.approx(unit.metrics["loss"], rel=1e-3)
    assert scaled.metrics["mae"] == pytest.approx(unit.metrics["mae"] * scale, rel=1e-3)


def test_each_of_several_outputs_is_learned_at_its_own_scale(fit):
    targets = np.stack([SIZES * 1e5 + 4e5, SIZES[::-1] * 1e-3], axis=1)
    run = fit(
        "run", targets, "--optim", "adamw", "--learning_rate", 0.01, "--max_steps", 60, "--batch_size", 16
    )
    assert (np.abs(predicted(run) - targets).mean(axis=0) < 0.3 * targets.std(axis=0)).all()


@pytest.mark.parametrize(
    ("model", "flags"),
    [("bert", []), ("bert", ["--lora"]), ("bert", ["--lora", "--merge_lora"]), ("llama", [])],
)
def test_the_saved_model_predicts_in_the_files_units(fit, tmp_path, monkeypatch, model, flags):
    run = fit("run", SIZES * 300 + 600, *flags, model=model)
    expected = predicted(run)
    again = evaluate(tmp_path / "out", "--model", run.folder).ok()
    assert predicted(again) == pytest.approx(expected, abs=0.01)
    assert again.metrics == pytest.approx(run.metrics, rel=1e-4)
    loaded = loaded_by_card(run.folder / "model", monkeypatch)
    with torch.no_grad():
        logits = [
            loaded["model"].eval()(**loaded["tokenizer"](word, return_tensors="pt")).logits for word in WORDS
        ]
    assert torch.cat(logits).flatten().tolist() == pytest.approx(expected, abs=0.01)


def test_processes_and_a_resume_change_nothing(fit):
    targets, steady = SIZES * 300 + 600, ["--lr_scheduler_type", "constant"]
    fit("parts", targets, *steady, "--max_steps", 3).ok()
    resumed, whole = (
        fit("parts", targets, *steady, "--resume", processes=2).ok(),
        fit("whole", targets, *steady),
    )
    assert predicted(resumed) == pytest.approx(predicted(whole), abs=0.01)
    assert_same_run(fit("two", SIZES, processes=2), fit("one", SIZES).ok())


def test_training_on_starts_from_what_the_model_predicted(fit):
    first = fit("first", SIZES * 300 + 600).ok()
    second = fit("second", SIZES * 200 + 700, "--model", first.folder, "--learning_rate", 1e-12)
    assert predicted(second) == pytest.approx(predicted(first), abs=0.01)


def test_a_head_without_a_bias_refuses_targets_that_it_cannot_reach(fit):
    fit("run", SIZES + 1990, model="llama").refused("no bias", "Subtract")
