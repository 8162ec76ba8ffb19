"""The best model. In `line_job`, the evaluation is best after step 6."""

import json
import shutil
from contextlib import nullcontext

import pytest

from evenstep.config import Config
from evenstep.engine.run_folder.checkpoints import checksum_of
from evenstep.engine.run_folder.progress import prefers_greater
from evenstep.lib.errors import UserError
from tests.support import faults
from tests.support.jobs import assert_identical_weights, edit, write_rows
from tests.support.launch import train


@pytest.fixture
def best(line, tmp_path):
    choosing = ["--eval_steps", 2, "--load_best_model_at_end", "--save_total_limit", 1]
    return [*line, "--eval_data", tmp_path / "held.jsonl", *choosing]


def slope(run):
    return run.ok().weights["weight"].item()


def forget_new_fields(checkpoint):
    state = json.loads((checkpoint / "state.json").read_text())
    del state["progress"]["awaits_evaluation"]
    state["checksum"] = checksum_of({key: state[key] for key in state.keys() - {"format", "checksum"}})
    (checkpoint / "state.json").write_text(json.dumps(state | {"format": 1}))


@pytest.mark.parametrize("first", ["finished", "stopped", "older"])
def test_a_last_step_that_was_best_stays_best_when_the_run_is_made_longer(best, tmp_path, first):
    whole = train(tmp_path / "whole", *best, "--max_steps", 12).ok()
    train(tmp_path / "run", *best, hooks=[faults.signal_in_step(6)] * (first == "stopped"))
    if first == "older":
        forget_new_fields(tmp_path / "run/checkpoints/step-6")
    longer = train(tmp_path / "run", *best, "--max_steps", 12)
    assert slope(longer) == slope(whole) == pytest.approx(1, abs=0.05)
    assert [line["step"] for line in longer.log if "eval_loss" in line] == [2, 4, 6, 8, 10, 12]


def test_without_its_best_checkpoint_a_run_fails_and_loses_nothing(best, tmp_path):
    weights = train(tmp_path / "run", *best, "--max_steps", 8).ok().folder / "model/model.safetensors"
    before = weights.read_bytes()
    shutil.rmtree(tmp_path / "run/checkpoints/step-6")
    train(tmp_path / "run", *best, "--max_steps", 10).refused("step-6", "load_best_model_at_end")
    assert weights.read_bytes() == before
    edit(tmp_path / "run/config.yaml", "load_best_model_at_end: true", "load_best_model_at_end: false")
    assert slope(train(tmp_path / "run", "--resume")) > 1.2
    assert (tmp_path / "run/kept-1/model/model.safetensors").read_bytes() == before


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(best, tmp_path):
    flags = [*best, "--max_steps", 20, "--early_stopping_patience"]
    assert train(tmp_path / "run", *flags, 1).ok().steps[-1]["step"] == 8
    longer = train(tmp_path / "run", *flags, 1, "--max_steps", 30).ok()
    assert "raise --early_stopping_patience" in longer.output and "grows" not in longer.output
    patient, whole = (train(tmp_path / name, *flags, 3).ok() for name in ("run", "whole"))
    assert_identical_weights(patient, whole)
    assert patient.steps[-1]["step"] == whole.steps[-1]["step"] == 12
    train(tmp_path / "run", *flags, 2).refused("--early_stopping_patience was 3")


def test_an_evaluation_that_only_an_ending_brought_uses_up_no_patience(best, tmp_path):
    flags = [*best, "--early_stopping_patience", 2, "--max_steps"]
    train(tmp_path / "run", *flags, 7).ok()
    assert train(tmp_path / "run", *flags, 20).ok().steps[-1]["step"] == 10


@pytest.mark.parametrize("name", ["rmse", "eval_val_MAPE"])
def test_errors_are_better_when_lower(best, tmp_path, name):
    run = train(tmp_path / "run", *best, "--max_steps", 12, "--metric_for_best_model", name)
    assert slope(run) == pytest.approx(1, abs=0.05)


def test_the_direction_of_an_unknown_metric_is_not_guessed(best, tmp_path):
    flags = [*best, "--max_steps", 12, "--metric_for_best_model", "oddness"]
    train(tmp_path / "run", *flags).refused("--greater_is_better")
    assert slope(train(tmp_path / "run", *flags, "--greater_is_better", "false")) == pytest.approx(
        1, abs=0.05
    )


@pytest.mark.parametrize(
    ("names", "greater"),
    [
        ("fpr eer hit_length_limit error_rate loss_accuracy_head cer", False),
        ("distance_correlation f1_micro exact_match rougeL recall_at_5 error_recall", True),
        ("cost regret neg_log_loss accuracy_drop", None),
    ],
)
def test_only_a_well_known_name_has_a_direction(names, greater):
    for name in names.split():
        with pytest.raises(UserError) if greater is None else nullcontext():
            assert prefers_greater(Config(metric_for_best_model=name)) is greater, name


def test_a_wrong_metric_fails_before_training_and_leaves_no_folder(best, tiny, tmp_path):
    train(tmp_path / "run", *best, "--metric_for_best_model", "rsme").refused("rmse", "not rsme")
    flags = [*tiny.job("seq2seq"), "--load_best_model_at_end", "--metric_for_best_model", "rouge"]
    train(tmp_path / "run", *flags).refused("rougeL", "not rouge.")
    assert not (tmp_path / "run").exists()


def test_the_trial_of_a_metric_changes_no_weight(tiny, tmp_path):
    flags = [*tiny.job("language-model"), "--max_steps", 2, "--load_best_model_at_end", "--eval_steps", 2]
    options = {"processes": 2, "hooks": [faults.fsdp_on_cpu()]}
    tried = train(tmp_path / "a", *flags, "--metric_for_best_model", "perplexity", **options)
    assert_identical_weights(tried, train(tmp_path / "b", *flags, **options).ok())


def test_the_metric_may_be_corrected_until_it_has_chosen_a_step(best, tmp_path):
    train(tmp_path / "run", *best, hooks=[faults.signal_in_step(1)])
    train(tmp_path / "run", *best, "--metric_for_best_model", "rmse").ok()
    train(tmp_path / "run", *best, "--metric_for_best_model", "loss").refused("--metric_for_best_model was")


def test_an_evaluation_that_is_not_finite_names_its_row_and_chooses_nothing(best, tmp_path):
    write_rows(tmp_path / "held.jsonl", [{"x": 1, "y": 1}, {"x": 1, "y": "nan"}])
    output = train(tmp_path / "run", *best).ok().output
    assert f"not finite for {tmp_path}/held.jsonl, line 2." in output and "can't be the best" in output
