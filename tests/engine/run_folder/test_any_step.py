"""A run is usable at any step: as --model, and by ending it where it stands."""

import shutil
import signal
from statistics import fmean

import pytest

from tests.support import faults
from tests.support.jobs import DROPPING, assert_identical_weights, edit, line_job, snapshot
from tests.support.launch import evaluate, start, train, wait_until

STEADY = (*DROPPING, "--lr_scheduler_type", "constant", "--batch_size", 5)


def stop_at(step, folder, *flags, hooks=(), **options):
    hooks = [*hooks, faults.signal_in_step(step, signal.SIGINT)]
    run = train(folder, *flags, "--max_steps", 300, hooks=hooks, **options)
    assert run.status == 130, run.output
    return run


def test_a_run_stopped_with_ctrl_c_is_scored_branched_from_and_ended(tiny, tmp_path):
    job = *tiny.job("classifier"), *STEADY
    short = train(tmp_path / "short", *job, "--max_steps", 3).ok()
    run = stop_at(
        3, tmp_path / "run", *[word for word in job if word not in ("--report_to", "none")], "--eval_steps", 2
    )
    report, before = (run.folder / "report.html").read_text(), snapshot(run.folder)
    assert "state at step 3, with the scores of step 2" in report and "<svg" in report
    assert "--max_steps 3 ends it" in run.output

    for number, model in enumerate([run.folder, run.folder / "checkpoints/step-3"]):
        scored = evaluate(tmp_path / f"scored-{number}", "--model", model, processes=1 + number).ok()
        assert scored.metrics == pytest.approx(short.metrics)
    branch = train(tmp_path / "branch", *job, "--model", run.folder, "--max_steps", 2)
    assert_identical_weights(branch, train(tmp_path / "b", *job, "--model", short.folder, "--max_steps", 2))
    assert snapshot(run.folder) == before

    train(run.folder, "--resume", "--max_steps", 4).refused("give --max_steps 3")
    train(run.folder / "checkpoints/step-3", "--resume").refused("is a checkpoint", "--model")
    ended = train(run.folder, "--resume", "--max_steps", 3)
    assert_identical_weights(ended, short)
    assert ended.metrics == short.metrics and ended.steps == run.steps and ended.log[-1]["step"] == 3
    assert "not finished" not in (run.folder / "report.html").read_text()
    assert not list(run.folder.glob("kept-*"))


@pytest.mark.parametrize(
    ("name", "hooks"), [("adapters", []), ("pictures", []), ("language-model", [faults.fsdp_on_cpu()])]
)
def test_a_checkpoint_scores_as_its_run_did_at_that_step(tiny, tmp_path, name, hooks):
    flags = *tiny.job(name), *STEADY, "--eval_steps", 2, "--save_steps", 2
    run = stop_at(3, tmp_path / "run", *flags, hooks=hooks, processes=2)
    scored = evaluate(tmp_path / "e", "--model", run.folder / "checkpoints/step-2", hooks=hooks, processes=2)
    logged = next(line for line in run.log if "eval_loss" in line)
    assert scored.ok().metrics["loss"] == pytest.approx(logged["eval_loss"], rel=1e-6)


def test_a_branch_outlives_the_run_that_it_came_from(tiny, tmp_path):
    job = *tiny.job("language-model"), *STEADY
    parent = stop_at(2, tmp_path / "parent", *job)
    flags = *job, "--model", parent.folder, "--lora", "--max_steps", 4, "--resume"
    whole = train(tmp_path / "whole", *flags).ok()
    assert train(tmp_path / "branch", *flags, hooks=[faults.signal_in_step(2)]).status == 143
    shutil.rmtree(parent.folder)
    moved = (tmp_path / "branch").rename(tmp_path / "moved")
    assert_identical_weights(train(moved, *flags), whole)
    assert evaluate(tmp_path / "again", "--model", moved).ok().metrics == whole.metrics


def test_a_live_run_is_scored_while_it_deletes_its_checkpoints(tiny, tmp_path):
    flags = *tiny.job("classifier"), *STEADY, "--save_steps", 1, "--save_total_limit", 1, "--eval_steps", 1
    live = start("train.py", tmp_path / "run", *flags, "--max_steps", 100_000)
    try:
        wait_until(lambda: (tmp_path / "run/report.html").exists())
        scored = evaluate(tmp_path / "scored", "--model", tmp_path / "run").ok()
    finally:
        live.processes[0].terminate()
    logged = {line["step"]: line["eval_loss"] for line in live.wait().log if "eval_loss" in line}
    step = int(scored.output.partition("checkpoints/step-")[2].partition(".")[0])
    assert scored.metrics["loss"] == pytest.approx(logged[step], rel=1e-6)


def test_what_a_checkpoint_cannot_give_is_refused(tiny, tmp_path):
    base = shutil.copytree(tiny.model("llama"), tmp_path / "base")
    run = stop_at(2, tmp_path / "run", *tiny.job("adapters"), "--model", base, *STEADY, "--save_steps", 1)
    evaluate(tmp_path / "e", "--model", run.folder / "checkpoints/step-7").refused(
        "doesn't exist", "`step-2`"
    )
    next((run.folder / "checkpoints/step-2").glob("*.distcp")).write_bytes(b"torn")
    evaluate(tmp_path / "e", "--model", run.folder / "checkpoints/step-2").refused("is damaged")
    evaluate(tmp_path / "e", "--model", run.folder).refused("step-2 is damaged", "`step-1`")
    evaluate(tmp_path / "e", "--model", run.folder / "checkpoints/step-1").ok()
    train(run.folder, "--resume", "--max_steps", 2).refused("give --max_steps 1")
    edit(base / "config.json", '"rms_norm_eps": 1e-06', '"rms_norm_eps": 0.1')
    evaluate(tmp_path / "f", "--model", run.folder).refused("model that it began from has changed")


def test_a_checkpoint_is_no_consent_to_its_runs_code(tiny, tmp_path):
    run = stop_at(2, tmp_path / "run", *line_job(tmp_path))
    stranger = {"XDG_STATE_HOME": str(tmp_path / "another-user")}
    flags = *tiny.job("classifier"), "--model", run.folder
    train(tmp_path / "branch", *flags, env=stranger).refused("names code to run")


def test_ending_a_run_lets_its_last_step_be_the_best(tmp_path):
    flags = *line_job(tmp_path), "--eval_data", tmp_path / "held.jsonl", "--load_best_model_at_end"
    run = stop_at(5, tmp_path / "run", *flags, "--eval_steps", 3)
    ended = train(run.folder, "--resume", "--max_steps", 5).ok()
    losses = {line["step"]: line["eval_loss"] for line in ended.log if "eval_loss" in line}
    assert ended.metrics["loss"] == losses[5] < losses[3]


def test_an_edited_report_is_kept(tmp_path):
    run = stop_at(2, tmp_path / "run", *line_job(tmp_path))
    edit(run.folder / "report.html", "<h1>", "<h1>Mine: ")
    train(run.folder, "--resume", "--max_steps", 2).ok()
    assert "Mine: " in (run.folder / "kept-1/report.html").read_text()


def test_the_mean_loss_is_since_the_last_logged_step_also_across_a_resume(tmp_path):
    each = [line["loss"] for line in train(tmp_path / "each", *line_job(tmp_path)).ok().steps]
    train(tmp_path / "run", *line_job(tmp_path), "--logging_steps", 4, hooks=[faults.signal_in_step(3)])
    means = [line["mean_loss"] for line in train(tmp_path / "run", "--resume").ok().steps]
    assert means == pytest.approx([each[0], fmean(each[1:4]), fmean(each[4:])])


def test_a_runs_model_is_scored_though_its_run_json_is_damaged(tmp_path):
    run = train(tmp_path / "run", *line_job(tmp_path), "--eval_data", tmp_path / "held.jsonl").ok()
    (run.folder / "run.json").write_text("{")
    flags = "--model", run.folder / "model", "--eval_data", tmp_path / "held.jsonl"
    assert evaluate(tmp_path / "again", *flags).ok().metrics == run.metrics
