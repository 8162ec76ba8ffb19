"""Several evaluation sets, and the flags that take only the first rows."""

import shutil

import pytest

from evenstep.cli.flags import read_config
from evenstep.lib.errors import UserError
from tests.support.jobs import EXACT, own_task, write_rows
from tests.support.launch import evaluate, read_lines, train


def test_each_set_is_scored_apart_and_none_is_trained_on(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, count, seed in (("train", 11, 0), ("a", 7, 1), ("b,c", 9, 2)):
        shutil.copy(tiny.data("text-classification", count, seed), data / f"{name}.jsonl")
    flags = *tiny.job("classifier"), *EXACT, "--train_data", data / "*.jsonl", "--max_steps", 4
    flags += "--eval_data", data / "a.jsonl", data / "b,c.jsonl", "--eval_steps", 1
    run = train(
        tmp_path / "run", *flags, "--load_best_model_at_end", "--metric_for_best_model", "b-c_loss"
    ).ok()
    a, b = (
        evaluate(tmp_path / name, "--model", run.folder, "--eval_data", data / f"{name}.jsonl").ok()
        for name in ("a", "b,c")
    )
    assert "11 to train" in run.output and (a.metrics["examples"], b.metrics["examples"]) == (7, 9)
    assert run.metrics == a.metrics | {f"b-c_{name}": value for name, value in b.metrics.items()}
    assert b.metrics["loss"] == min(line["eval_b-c_loss"] for line in run.log if "eval_loss" in line)
    assert (run.predictions, read_lines(run.folder / "b-c_predictions.jsonl")) == (
        a.predictions,
        b.predictions,
    )
    again = evaluate(tmp_path / "again", "--model", run.folder, processes=2).ok()
    assert again.metrics == pytest.approx(run.metrics)
    write_rows(data / "b,c.jsonl", read_lines(data / "b,c.jsonl")[1:])
    train(run.folder, "--resume", "--max_steps", 5).refused("b-c evaluation data has changed")


def test_a_dataset_task_reads_each_set_as_its_eval_data(tmp_path):
    for name, rows in {"a": "1,1\n2,0\n", "b": "3,1\n4,0\n5,1\n"}.items():
        (tmp_path / f"{name}.csv").write_text(f"heat,rain\n{rows}")
    flags = "--task", own_task("WeatherItems", "own_tasks"), *EXACT, "--train_data", tmp_path / "a.csv"
    run = train(tmp_path / "run", *flags, "--eval_data", tmp_path / "a.csv", tmp_path / "b.csv").ok()
    assert (run.metrics["examples"], run.metrics["b_examples"]) == (2, 3)


def test_a_list_in_a_recipe_names_sets_by_their_stems(tmp_path):
    (tmp_path / "recipe.yaml").write_text("eval_data: [a.csv, b.csv.gz, hard/*.csv, c.v2.tsv]")
    config = read_config("train", ["--config", tmp_path / "recipe.yaml"])
    assert (config.eval_data, config.other_sets) == ("a.csv", ["b", "hard", "c.v2"])
    with pytest.raises(UserError, match="both be scored as `test`"):
        read_config("train", ["--eval_data", "a.csv", "x/test.csv", "y/test.csv"])
    with pytest.raises(UserError, match="Give one for each"):
        read_config("train", ["--eval_data", "a.en", "b.en", "--eval_targets", "a.de"])


def test_max_samples_take_the_first_rows(tiny, tmp_path):
    job = *tiny.job("classifier"), *EXACT
    run = train(tmp_path / "run", *job, "--max_train_samples", 6, "--max_eval_samples", 4).ok()
    first = train(tmp_path / "first", *tiny.job("classifier", rows=6, held=4), *EXACT).ok()
    assert (run.metrics, run.predictions) == (first.metrics, first.predictions)
    assert len((run.folder / "predictions.csv").read_text().splitlines()) == 5
    new = evaluate(
        tmp_path / "new", "--model", run.folder, "--eval_data", tiny.data("text-classification", 9)
    )
    assert new.ok().metrics["examples"] == 9
