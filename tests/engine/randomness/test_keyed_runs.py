"""With no flag, a model that draws random numbers gives the same run on any number of processes."""

import re

import pytest

from tests.support import faults
from tests.support.jobs import assert_same_predictions, assert_same_run
from tests.support.launch import ROOT, evaluate, train

FLAGS = ("--optim", "sgd", "--learning_rate", 0.05, "--logging_steps", 1, "--report_to", "none")
FLAGS += ("--batch_size", 10, "--max_steps", 5)
KEYED = "the same on any number and kind of devices; random numbers are keyed by example"


def noisy(name):
    return ["--task", f"{ROOT}/tests/support/noisy.py:{name}", *FLAGS]


def result(run):
    return re.search(r"^Result +(.*)", run.ok().output, re.MULTILINE)[1]


@pytest.mark.parametrize(
    "name",
    "DropPath Channels TimeFirst Flattened Stacked StackedBehindZeros LayerDrop Transformer Whisper".split(),  # noqa: SIM905
)
def test_a_draw_is_the_same_in_any_micro_batch(tmp_path, name):
    whole = train(tmp_path / "whole", *noisy(name))
    assert result(whole) == KEYED
    assert_same_run(train(tmp_path / "rows", *noisy(name), "--max_micro_batch_size", 1), whole)


def test_noise_is_the_same_on_any_processes_after_a_resume_and_each_time_it_is_scored(tmp_path):
    alone = train(tmp_path / "alone", *noisy("Diffusion"))
    assert result(alone) == KEYED
    stopped = train(tmp_path / "moved", *noisy("Diffusion"), processes=2, hooks=[faults.signal_in_step(2)])
    assert stopped.status == 143
    assert_same_run(train(tmp_path / "moved", "--resume", processes=3), alone)
    assert_same_predictions(evaluate(tmp_path / "again", "--model", alone.folder, processes=2).ok(), alone)
    other = evaluate(tmp_path / "seeded", "--model", alone.folder, "--eval_data", "made up", "--seed", 1).ok()
    same = evaluate(tmp_path / "same", "--model", alone.folder, "--eval_data", "made up").ok()
    assert other.metrics["loss"] != pytest.approx(same.metrics["loss"], rel=1e-3)


def test_an_example_of_several_texts_is_keyed_and_packed(tiny, tmp_path):
    flags = [*tiny.job("sentence-embedding"), *FLAGS, "--batch_size", 3, "--max_steps", 2]
    packed = train(tmp_path / "packed", *flags)
    assert result(packed) == KEYED and "packed without padding" in packed.output
    assert_same_run(train(tmp_path / "padded", *flags, "--fast_paths", "false"), packed)


def test_a_models_own_gradient_checkpointing_draws_the_same_again(tmp_path):
    kept = train(tmp_path / "kept", *noisy("NotRecomputed")).ok()
    for name in ("Recomputed", "Reentrant"):
        assert_same_run(train(tmp_path / name, *noisy(name)), kept)


def test_fsdps_own_activation_checkpointing_keeps_the_masks(tiny, tmp_path):
    """Accelerate's doesn't rewind the generator."""
    flags = [*tiny.job("language-model"), *FLAGS, "--dropout", 0.2]
    sharded = {
        "processes": 2,
        "hooks": [faults.fsdp_on_cpu()],
        "env": {"FSDP_ACTIVATION_CHECKPOINTING": "true"},
    }
    assert_same_run(train(tmp_path / "a", *flags, **sharded), train(tmp_path / "b", *flags).ok())


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Recurrent", "of this kind; 2 virtual devices for unkeyed random numbers"),
        ("FromNumpy", "of this kind; 2 virtual devices for unkeyed random numbers"),
        ("OneByOne", "of this kind; 2 virtual devices for unkeyed random numbers"),
        ("UnkeyedAtRest", "of this kind; 2 virtual devices for unkeyed random numbers"),
        ("InCollate", "of this kind; 2 virtual devices for unkeyed random numbers"),
        ("Mixup", "1 virtual device for unkeyed random numbers and a coupled loss"),
        ("MixupBehindACoin", "keyed by example; 1 virtual device for a coupled loss"),
    ],
)
def test_what_cant_be_keyed_runs_in_virtual_devices(tmp_path, name, says):
    alone, two = train(tmp_path / "alone", *noisy(name)), train(tmp_path / "two", *noisy(name), processes=2)
    assert result(alone).endswith(says)
    assert_same_run(two, alone)
    assert ("start a run with --virtual_devices 2" in two.output) == ("1 virtual device" in says)


@pytest.mark.parametrize("name", ["LateTorch", "LateNumpy", "LatePython"])
def test_a_draw_that_the_start_didnt_see_stops_the_run_with_a_flag_that_settles_it(tmp_path, name):
    train(tmp_path / "run", *noisy(name), "--save_steps", 1).refused("Step 2 drew", "--virtual_devices 2")
    resumed = train(tmp_path / "run", "--resume", "--virtual_devices", 2, processes=2)
    assert_same_run(resumed, train(tmp_path / "whole", *noisy(name), "--virtual_devices", 2).ok())


def test_a_late_draw_in_a_loader_worker_stops_the_run_too(tmp_path):
    train(tmp_path, *noisy("LateInCollate"), "--dataloader_num_workers", 1).refused("Step 1 drew")


def test_load_may_draw_from_the_global_generators(tmp_path):
    alone = train(tmp_path / "alone", *noisy("InLoad"))
    assert "virtual" not in result(alone)
    assert_same_run(train(tmp_path / "two", *noisy("InLoad"), processes=2), alone)


def test_sampled_predictions_are_the_same_on_any_processes(tmp_path):
    flags = [*noisy("Sampling"), "--eval_share", 0.5]
    alone = train(tmp_path / "alone", *flags).ok()
    assert len({line["prediction"] for line in alone.predictions}) > 15
    assert_same_run(train(tmp_path / "three", *flags, processes=3), alone)


def test_a_generator_of_the_models_own_is_refused_unless_the_flag_accepts_it(tmp_path):
    train(tmp_path / "a", *noisy("OwnGenerator")).refused("generator of its own", "--native_dropout")
    accepted = train(tmp_path / "b", *noisy("OwnGenerator"), "--native_dropout")
    assert result(accepted).startswith("may depend on the devices")


def test_native_dropout_is_torchs_own_and_a_resume_keeps_it(tmp_path):
    flags = [*noisy("NotRecomputed"), "--native_dropout"]
    alone, two = train(tmp_path / "alone", *flags), train(tmp_path / "two", *flags, processes=2).ok()
    assert result(alone) == "varies with the number of devices, through unkeyed random numbers"
    assert two.steps[0]["loss"] != pytest.approx(alone.steps[0]["loss"], rel=1e-3)
    train(tmp_path / "alone", "--resume", "--native_dropout", "false").refused("--native_dropout was True")
    train(tmp_path / "alone", "--resume", "--virtual_devices", 2).refused("--virtual_devices was None")
