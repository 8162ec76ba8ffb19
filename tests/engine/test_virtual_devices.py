"""Virtual devices: by default for BatchNorm and a coupled loss, and with --virtual_devices."""

import os
import re

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from PIL import Image

from evenstep.cli.task_classes import task_class
from evenstep.lib.host import usable_cores
from tests.support import faults
from tests.support.jobs import EXACT, LABELS, assert_same_predictions, assert_same_run, own_task
from tests.support.launch import ROOT, evaluate, train
from tests.support.plain import losses_and_norms

STEPS = 4
FLAGS = (*EXACT, "--dropout", 0.25, "--virtual_devices", 4, "--batch_size", 9, "--max_steps", STEPS)
FSDP = faults.fsdp_on_cpu()


def in_float64():
    """In float32, about one run in six has a near tie in a ReLU or a max-pool that rounding flips."""
    task = task_class("image-classification")
    build, forward = task.build_model, task.forward
    task.build_model = lambda self: build(self).double()
    task.forward = lambda self, model, batch: forward(self, model, {"inputs": batch["inputs"].double()})


def plain_resnet_loop(folder, images):
    """Nothing of evenstep. As under DDP, all groups start from one set of statistics, and group 0's stay."""
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).double().train()
    processor, files = transformers.AutoImageProcessor.from_pretrained(folder), sorted(images.glob("*/*.png"))
    pixels = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    labels = torch.tensor([LABELS.index(file.parent.name) for file in files])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    orders = [np.random.RandomState([42, epoch]).permutation(len(files)) for epoch in range(STEPS // 2)]
    logged = []
    for batch in [part for order in orders for part in (order[:9], order[9:])]:
        before, loss = {name: buffer.clone() for name, buffer in model.named_buffers()}, 0
        for number in range(min(4, len(batch))):
            group, buffers = batch[number::4], {name: value.clone() for name, value in before.items()}
            inputs = {"pixel_values": pixels[group].double(), "labels": labels[group]}
            output = torch.func.functional_call(model, buffers if number else {}, (), inputs)
            loss += output.loss * len(group) / len(batch)
        loss.backward()
        logged += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return logged, model.state_dict()


def test_a_resnet_equals_a_plain_loop_over_the_groups_with_its_running_statistics(tiny, tmp_path):
    task, images = tiny.job("image-classification")[:2], tiny.data("image-classification", 11)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        tiny.model("resnet"), id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
    )
    for part in (model, transformers.ViTImageProcessorPil(size={"height": 128, "width": 128})):
        part.save_pretrained(tmp_path / "resnet")
    flags = [*task, *FLAGS, "--model", tmp_path / "resnet", "--train_data", images, "--eval_data", images]
    alone = train(tmp_path / "alone", *flags, hooks=[in_float64]).ok()
    logged, weights = plain_resnet_loop(tmp_path / "resnet", images)
    assert losses_and_norms(alone) == pytest.approx(logged, rel=1e-4)
    torch.testing.assert_close(alone.weights, dict(weights), atol=1e-5, rtol=0)
    assert {int(value) for name, value in weights.items() if "num_batches" in name} == {STEPS}

    recomputed = train(tmp_path / "a", *flags, "--gradient_checkpointing", processes=2, hooks=[in_float64])
    assert_same_run(recomputed, alone)
    assert_same_run(train(tmp_path / "b", *flags, processes=3, hooks=[in_float64, FSDP]), alone)


def with_threads_unset():
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(usable_cores())


def test_idle_processes_change_no_bit_of_the_image_recipe(tmp_path):
    flags = ["--config", ROOT / "recipes/image_classification.yaml", "--max_steps", 4, "--report_to", "none"]
    alone = train(tmp_path / "alone", *flags, hooks=[with_threads_unset]).ok()
    stopping = [with_threads_unset, faults.signal_in_step(2)]
    assert train(tmp_path / "moved", *flags, processes=2, hooks=stopping).status == 143
    moved = train(tmp_path / "moved", "--resume", processes=3, hooks=[with_threads_unset]).ok()
    torch.testing.assert_close(moved.weights, alone.weights, atol=0, rtol=0)
    assert [line["loss"] for line in moved.steps] == [line["loss"] for line in alone.steps]


def test_the_dummy_example_of_an_idle_process_cant_spoil_a_step(tiny, tmp_path):
    flags = [*tiny.job("pictures"), *EXACT, "--batch_size", 5, "--max_steps", 2]
    two = train(tmp_path / "two", *flags, processes=2, hooks=[faults.nan_in_steps({1, 2}, process=1)])
    assert_same_run(two, train(tmp_path / "alone", *flags).ok())


def with_a_penalty_in_the_loop():
    backward = Accelerator.backward

    def penalized(self, loss):
        backward(self, loss + sum(weight.square().sum() for weight in self._models[0].parameters()) / 100)

    Accelerator.backward = penalized


def test_a_penalty_that_every_process_adds_counts_once_also_if_some_are_idle(tiny, tmp_path):
    flags = [*tiny.job("pictures"), *EXACT, "--batch_size", 5, "--max_steps", 2]
    alone = train(tmp_path / "alone", *flags, hooks=[with_a_penalty_in_the_loop]).ok()
    assert_same_run(train(tmp_path / "two", *flags, processes=2, hooks=[with_a_penalty_in_the_loop]), alone)


def test_a_group_of_one_row_gets_the_same_running_statistics_on_any_process(tiny, tmp_path):
    flags = [*tiny.job("pictures"), *FLAGS, "--batch_size", 5, "--learning_rate", 0.005]
    several = train(tmp_path / "several", *flags, processes=5)
    assert_same_run(several, train(tmp_path / "alone", *flags).ok())
    assert "5 processes share 4 virtual devices" in several.output


def test_a_stream_recomputed_layers_and_shards_keep_the_masks(tiny, tmp_path):
    flags = [*tiny.job("language-model", 20), *FLAGS, "--streaming", "--shuffle_rows", 7]
    sharded = train(tmp_path / "a", *flags, "--gradient_checkpointing", processes=3, hooks=[FSDP])
    assert_same_run(sharded, train(tmp_path / "b", *flags).ok())
    assert [line["examples"] for line in sharded.steps] == [9, 9, 2, 9]


@pytest.mark.parametrize("native", [False, True])
def test_the_masks_differ_by_group_step_and_seed_and_have_the_rate_that_was_asked_for(tmp_path, native):
    def masks(name, *flags, **options):
        flags += ("--native_dropout", native)
        run = train(
            tmp_path / name, "--task", own_task("Masks"), *FLAGS, "--batch_size", 8, *flags, **options
        )
        return sorted(
            re.findall(r"^mask (\S+) drops (\S+), collate drew (.+)", run.ok().output, re.MULTILINE)
        )

    found = masks("alone")
    patterns, rates, draws = zip(*found)
    assert len(set(patterns)) == len(set(draws)) == len(found) == 4 * STEPS
    assert [float(rate) for rate in rates] == pytest.approx([0.25] * len(rates), abs=0.015)  # 5 deviations
    assert masks("several", "--dataloader_num_workers", 1, processes=2) == found
    assert not {pattern for pattern, *_ in masks("seeded", "--seed", 1)} & set(patterns)


def test_a_coupled_loss_is_the_same_in_training_and_in_evaluation(tmp_path):
    flags = ["--task", own_task("InBatchNegatives"), *FLAGS]
    alone = train(tmp_path / "alone", *flags).ok()
    assert_same_run(train(tmp_path / "several", *flags, processes=3), alone)
    assert_same_predictions(evaluate(tmp_path / "again", "--model", alone.folder, processes=2).ok(), alone)
    assert "4 virtual devices for a coupled loss" in alone.output and alone.metrics["loss"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max_micro_batch_size", 2], ["micro-batches of 3", "--virtual_devices 5"]),
        (["--balance", "speed"], ["--balance speed", "--virtual_devices"]),
        (["--virtual_devices", 0], ["--virtual_devices"]),
    ],
)
def test_a_flag_that_would_change_the_cut_is_refused(tmp_path, flags, words):
    train(tmp_path / "run", *FLAGS, *flags).refused(*words)


def test_a_group_that_does_not_fit_is_not_split_and_a_resume_keeps_the_groups(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *FLAGS]
    run = train(tmp_path / "full", *flags, hooks=[faults.out_of_memory(above=2)])
    run.refused("the 3 examples of one virtual device", "more --virtual_devices", "--gradient_checkpointing")
    train(tmp_path / "run", *flags).ok()
    train(tmp_path / "run", "--resume", "--virtual_devices", 2).refused("--virtual_devices was 4")


def test_batch_norm_gets_one_for_every_32_examples_and_the_run_stores_the_number(tiny, tmp_path):
    flags = [*tiny.job("pictures", 80), *EXACT, "--batch_size", 65, "--max_steps", 3]
    alone = train(tmp_path / "alone", *flags).ok()
    assert "3 virtual devices for BatchNorm" in alone.output and "Warning" not in alone.output
    assert "virtual_devices: 3" in (alone.folder / "config.yaml").read_text()
    assert_same_run(train(tmp_path / "given", *flags, "--virtual_devices", 3), alone)
    assert train(tmp_path / "moved", *flags, processes=2, hooks=[faults.signal_in_step(1)]).status == 143
    train(tmp_path / "moved", "--resume", "--virtual_devices", 2).refused("--virtual_devices was 3")
    assert_same_run(train(tmp_path / "moved", *flags, "--resume", processes=3), alone)
    refused = train(tmp_path / "small", *flags, "--max_micro_batch_size", 8)
    refused.refused("--virtual_devices 3, the default for this model", "--virtual_devices 9")


def test_a_coupled_loss_gets_one_in_all_and_idle_processes_are_named(tmp_path):
    flags = ["--task", own_task("InBatchNegatives"), *EXACT, "--batch_size", 40, "--max_steps", 3]
    alone, two = train(tmp_path / "alone", *flags).ok(), train(tmp_path / "two", *flags, processes=2)
    assert_same_run(two, alone)
    assert "1 virtual device; step 1 as micro-batches of 40" in alone.output and "idle" not in alone.output
    assert "some are idle. To use them all, start a run with --virtual_devices 2" in two.output
