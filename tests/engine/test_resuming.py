"""Real signals and kills, then --resume."""

import json
import re
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, assert_same_steps, needs, snapshot, write_rows
from tests.support.kills import soak
from tests.support.launch import ROOT, evaluate, read_lines, train

EPOCH = 4  # steps: 19 rows in batches of 5


@pytest.fixture(scope="module")
def flags(tiny):
    return [
        *tiny.job("language-model", 19),
        "--batch_size",
        5,
        "--learning_rate",
        0.01,
        "--logging_steps",
        1,
        "--resume",
    ]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *flags).ok()


def stop(folder, flags, step, number=signal.SIGTERM, processes=1):
    hooks = [faults.signal_in_step(step, number, process=processes - 1)]
    run = train(folder, *flags, processes=processes, hooks=hooks)
    assert run.status == 128 + number, run.output
    assert run.output.count(f"--resume --output_dir {folder}") == 1
    assert (folder / f"checkpoints/step-{step}").is_dir()
    return run


@pytest.mark.parametrize("processes", [1, 3])
def test_stopped_anywhere_and_resumed_the_weights_are_identical(flags, unbroken, tmp_path, processes):
    reference = unbroken if processes == 1 else train(tmp_path / "whole", *flags, processes=3).ok()
    stops = {
        2: signal.SIGTERM,
        EPOCH: signal.SIGUSR1,
        2 * EPOCH + 1: signal.SIGINT,
        2 * EPOCH + 3: signal.SIGHUP,
    }
    for step, number in stops.items():
        stop(tmp_path / "run", flags, step, number, processes)
    run = train(tmp_path / "run", "--resume", processes=processes)
    assert_identical_weights(run, reference)
    assert [line["loss"] for line in run.steps] == [line["loss"] for line in reference.steps]
    assert "keyed by example" in run.output  # so dropout was on


def test_resumed_on_2_then_3_then_1_processes_the_losses_are_the_same(flags, tmp_path):
    stop(tmp_path / "run", flags, 3, processes=2)
    stop(tmp_path / "run", flags, 7, processes=3)
    run = train(tmp_path / "run", *flags).ok()
    assert_same_steps(run, train(tmp_path / "whole", *flags).ok())
    assert "lm_head.weight" not in run.weights  # still tied


@pytest.mark.parametrize("job_name", ["adapters", "lora", "translation-example", "pictures"])
def test_adapters_fitted_state_and_batchnorm_resume_too(tiny, tmp_path, job_name):
    flags = [*tiny.job(job_name), "--max_steps", 4, "--resume"]
    stop(tmp_path / "run", flags, 2)
    assert_identical_weights(train(tmp_path / "run", *flags), train(tmp_path / "whole", *flags).ok())


def test_after_a_kill_no_step_is_doubled_in_the_log_or_in_tensorboard(flags, unbroken, tmp_path):
    flags = [*flags, "--save_steps", 3, "--eval_steps", 2]
    assert train(tmp_path, *flags, hooks=[faults.signal_in_step(9, signal.SIGKILL)]).status == -9
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    run = train(tmp_path, *flags)
    assert_identical_weights(run, unbroken)
    assert "step-6" in run.output
    assert [line["step"] for line in run.steps] == list(range(1, 13))
    assert [line["step"] for line in run.log if "eval_loss" in line] == list(range(2, 13, 2))
    events = [event for file in tmp_path.rglob("events.out.*") for event in EventFileLoader(str(file)).Load()]
    assert [event.step for event in events for value in event.summary.value if value.tag == "loss"] == list(
        range(1, 13)
    )
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-12", "step-9"]


def test_wandb_goes_on_in_its_project_and_a_tracker_that_starts_anew_gets_every_step(flags, tmp_path):
    flags = [*flags, "--max_steps", 4, "--logging_steps", 1, "--report_to", "wandb", "mlflow"]
    hooks, env = [faults.recording_trackers()], {"WANDB_PROJECT": "ours"}
    assert train(tmp_path, *flags, hooks=[*hooks, faults.signal_in_step(2)], env=env).status == 143
    output = train(tmp_path, *flags, hooks=hooks, env=env).ok().output
    assert "wandb project ours" in output and re.findall(r"wandb step (\d)", output) == ["3", "4"]
    assert re.findall(r"mlflow step (\d)", output) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("step", [0, 3])
def test_a_closed_pipe_saves_and_stops(flags, unbroken, tmp_path, step):
    run = train(tmp_path, *flags, hooks=[faults.close_pipe_in_step(step)])
    assert run.status == 128 + signal.SIGPIPE and f"after step {step or 1}, saved" in run.output
    assert_identical_weights(train(tmp_path, *flags), unbroken)


def test_under_nohup_a_closed_terminal_stops_nothing(flags, unbroken, tmp_path):
    hooks = [faults.under_nohup(), faults.signal_in_step(2, signal.SIGHUP)]
    assert_identical_weights(train(tmp_path, *flags, hooks=hooks), unbroken)


def test_a_long_log_stays_whole_and_only_some_of_it_is_sent_again(flags, tmp_path):
    stop(tmp_path, flags, 2)
    write_rows(tmp_path / "log.jsonl", [{"step": 1, "loss": 1.0}] * 5000)
    run = train(tmp_path, *flags, "--report_to", "mlflow", hooks=[faults.recording_trackers()]).ok()
    assert len(run.steps) == 5010 and 500 <= run.output.count("mlflow step 1\n") <= 1000


def test_a_run_that_cannot_catch_signals_says_so(flags, unbroken, tmp_path):
    assert "can't save" in train(tmp_path, *flags, hooks=[faults.in_a_thread()]).ok().output
    assert "can't save" not in unbroken.output


@pytest.mark.parametrize("damage", ["flipped bit", "missing file", "changed state"])
def test_a_damaged_checkpoint_is_passed_over_and_named(flags, unbroken, tmp_path, damage):
    stop(tmp_path, [*flags, "--save_steps", 3], 5)
    newest = tmp_path / "checkpoints/step-5"
    (tensors,) = newest.glob("*.distcp")
    if damage == "flipped bit":
        content = bytearray(tensors.read_bytes())
        content[len(content) // 2] ^= 1
        tensors.write_bytes(content)
    elif damage == "missing file":
        tensors.unlink()
    else:
        (newest / "state.json").write_text(
            (newest / "state.json").read_text().replace('"step": 5', '"step": 4')
        )
    run = train(tmp_path, *flags)
    assert_identical_weights(run, unbroken)
    assert "step-5 is damaged" in run.output and "step-3" in run.output


def test_checkpoints_are_also_saved_by_time(flags, tmp_path):
    hooks = [faults.signal_in_step(4, signal.SIGKILL, process=1)]
    train(tmp_path, *flags, "--save_minutes", 1e-6, processes=2, hooks=hooks)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-2", "step-3"]


def test_a_finished_run_is_left_alone_and_can_be_made_longer(flags, unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    before = snapshot(folder)
    assert "is finished" in train(folder, *flags).ok().output
    train(folder, *flags, "--num_train_epochs", 2).refused("12 steps", "only 8")
    train(folder, *flags[:-1]).refused("already holds a run", "--resume")
    assert snapshot(folder) == before
    longer = train(folder, *flags, "--num_train_epochs", 4).ok()
    assert "schedule is recomputed" in longer.output
    assert longer.steps[:12] == unbroken.steps and len(longer.steps) == 16
    assert longer.steps[12]["learning_rate"] == pytest.approx(0.01 * 4 / 16)


def test_changed_settings_and_data_are_refused_but_moved_data_is_not(tiny, flags, unbroken, tmp_path):
    folder, rows = tmp_path / "run", read_lines(tiny.data("causal-lm", 19))
    stop(folder, flags, 2)
    before = snapshot(folder)
    train(folder, *flags, "--batch_size", 4, "--seed", 1).refused(
        "--batch_size was 5 and is now 4", "--seed was 42"
    )
    edited = write_rows(tmp_path / "edited.jsonl", [*rows[:-1], {"text": "salt"}])
    train(folder, *flags, "--train_data", edited).refused("training data has changed")
    assert snapshot(folder) == before
    assert_identical_weights(
        train(folder, *flags, "--train_data", write_rows(tmp_path / "moved.jsonl", rows)), unbroken
    )


@pytest.mark.parametrize("processes", [1, 2])
def test_early_stopping_keeps_the_best_model_also_across_a_resume(tiny, tmp_path, processes):
    flags = [
        *tiny.job("language-model"),
        "--learning_rate",
        0.03,
        "--max_steps",
        60,
        "--eval_steps",
        2,
        "--resume",
    ]
    flags += ["--early_stopping_patience", 3, "--save_total_limit", 1]
    whole = train(tmp_path / "whole", *flags, processes=processes).ok()
    losses = {line["step"]: line["eval_loss"] for line in whole.log if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert max(losses) == best + 3 * 2 < 60
    assert whole.metrics["loss"] == losses[best]
    assert evaluate(tmp_path / "again", "--model", whole.folder).ok().metrics["loss"] == pytest.approx(
        losses[best]
    )
    stop(tmp_path / "run", flags, best + 3, processes=processes)
    assert_identical_weights(train(tmp_path / "run", *flags, processes=processes), whole)


def test_kill_9_at_random_moments():
    assert soak(kills=6, seed=0)["inside a save"] >= 1  # `soak` compares the weights


@pytest.fixture
def format_1(tmp_path):
    """Made by the first release, and never to be made again: it stands for what users have stored."""
    needs("causal-lm")
    return shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "format_1")


def test_a_run_folder_of_format_1_evaluates_and_resumes(format_1, tmp_path):
    stored = json.loads((format_1 / "finished/metrics.json").read_text())
    assert evaluate(tmp_path / "out", "--model", "finished", cwd=format_1).ok().metrics == pytest.approx(
        stored | {"truncated": 0, "seen_in_training": 0}, rel=1e-4
    )
    resumed = train(format_1 / "stopped", "--resume", cwd=format_1).ok()
    assert "step-2" in resumed.output and resumed.output.count("were corrected") == 1
    assert_same_steps(resumed, type(resumed)(0, "", format_1 / "finished"))
    assert all(torch.isfinite(weight).all() for weight in resumed.weights.values())


def test_a_run_of_format_1_still_notices_changed_data(format_1):
    (format_1 / "rows.jsonl").write_text((format_1 / "rows.jsonl").read_text().replace("sun", "rain"))
    train(format_1 / "stopped", "--resume", cwd=format_1).refused("data has changed")


def test_a_run_from_before_a_correction_keeps_its_head_and_says_so_once(tiny, tmp_path):
    """The first release kept a head of three classes for the numbers 0 and 1, and didn't record that."""
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "sun", "label": number} for number in (0, 1)])
    flags = [*tiny.job("classifier"), *EXACT, "--train_data", data, "--eval_data", data, "--resume"]
    as_then = ["--labels", "LABEL_0", "LABEL_1", "LABEL_2", "--max_steps", 1]
    first = train(folder := tmp_path / "run", *flags, *as_then).ok()
    summary = json.loads((folder / "run.json").read_text())
    summary = {"format": 1} | {key: summary[key] for key in ("finished", "steps", "data", "state", "id")}
    (folder / "run.json").write_text(json.dumps(summary))
    (folder / "config.yaml").write_text(re.sub(r"- LABEL_.\n", "", (folder / "config.yaml").read_text()))
    longer = [train(folder, *flags, "--max_steps", steps).ok() for steps in (2, 3)]
    assert [run.output.count("were corrected") for run in (first, *longer)] == [0, 1, 0]
    assert len(longer[1].weights["classifier.bias"]) == 3


@pytest.mark.parametrize("file", ["checkpoints/step-2/state.json", "run.json"])
def test_a_newer_format_is_refused_and_left_alone(format_1, file):
    path = format_1 / "stopped" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    before = snapshot(format_1)
    train(format_1 / "stopped", "--resume", cwd=format_1).refused("format 3", "Upgrade")
    assert snapshot(format_1) == before
