"""The loops on the pretend accelerator of support/pretend.py."""

import json
import re
from collections import Counter

import pytest
import torch

from tests.support import faults
from tests.support.jobs import DROPPING, JOBS, assert_same_predictions, assert_same_run, write_rows
from tests.support.launch import evaluate, train

PRETEND = faults.on_pretend_device()
SHORT = (*DROPPING, "--batch_size", 5, "--max_steps", 3, "--max_micro_batch_size", 2)


@pytest.mark.parametrize("name", [*JOBS, "distillation"])
def test_every_task_matches_the_cpu_and_seldom_waits_for_the_device(tiny, tmp_path, name):
    flags = [*tiny.job(name, held=3), *SHORT]
    run = train(tmp_path / "device", *flags, hooks=[PRETEND])
    assert_same_run(run, train(tmp_path / "cpu", *flags).ok())
    assert_same_predictions(evaluate(tmp_path / "again", "--model", run.folder, hooks=[PRETEND]).ok(), run)

    steps = [json.loads(found) for found in re.findall(r"^waits (.*)", run.output, re.MULTILINE)]
    assert "1 x PRETEND" in run.output and len(steps) == 2
    logged = sum(key.startswith(("loss", "grad_norm")) for key in run.steps[0])
    for micro_batches, waits in steps:
        waits = Counter(waits)
        # transformers looks at a mask that isn't packed, to see whether it can drop it.
        assert micro_batches == 3 and waits.pop("transformers.masking_utils", 0) <= 2 * micro_batches
        assert waits == {"evenstep.engine.distributed.backend": 1 + logged}  # first for the norm


def test_a_tensor_that_is_left_on_the_host_fails_there_and_not_on_the_cpu(tiny, tmp_path):
    flags, fault = [*tiny.job("language-model"), *SHORT], faults.leave_on_the_host()
    train(tmp_path / "cpu", *flags, hooks=[fault]).ok()
    run = train(tmp_path / "device", *flags, hooks=[PRETEND, fault])
    assert run.status != 0 and "Expected all tensors to be on the same device" in run.output


def test_recomputed_layers_draw_the_same_dropout_also_on_mps_with_an_old_torch(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *SHORT, "--native_dropout"]
    hooks = [PRETEND, faults.like_mps_before_torch_2_13()]
    recomputed = train(tmp_path / "a", *flags, "--gradient_checkpointing", hooks=hooks)
    assert_same_run(recomputed, train(tmp_path / "b", *flags, hooks=hooks).ok())


def test_a_large_batch_is_cut_unless_the_flag_says_otherwise(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "sun rain " * 25}] * 400)
    flags = [*tiny.job("language-model"), "--train_data", rows, "--batch_size", 400, "--max_steps", 1]
    assert "micro-batches of 321+79\n" in train(tmp_path / "a", *flags, hooks=[PRETEND]).ok().output
    asked = train(tmp_path / "b", *flags, "--max_micro_batch_size", 400, hooks=[PRETEND]).ok()
    assert "micro-batches of 400\n" in asked.output


def test_torchtpus_device_type_gets_fixed_shapes(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *SHORT]
    run = train(tmp_path / "tpu", *flags, hooks=[faults.on_pretend_device("tpu")])
    assert_same_run(run, train(tmp_path / "cpu", *flags).ok())
    assert "micro-batches of a fixed shape" in run.output


def weigh_unequally():
    faults.around_loss(
        lambda losses, size, step: {
            name: loss * (1 + torch.arange(size).to(loss)) for name, loss in losses.items()
        }
    )


def test_a_check_that_a_tpu_leaves_unread_stops_the_run_at_the_end_of_the_step(tiny, tmp_path):
    hooks = [faults.on_pretend_device("tpu"), weigh_unequally]
    run = train(tmp_path, *tiny.job("language-model"), *SHORT, hooks=hooks)
    assert run.status == 1 and "weights all tokens alike" in run.output and not run.steps
