"""A loss of one's own is trained as it was written, and a metric that was asked for is produced."""

import math

import pytest
import torch
from sklearn.metrics import recall_score, roc_auc_score
from torch.nn import functional

from tests.support import own_tasks
from tests.support.jobs import EXACT, assert_same_run, needs, own_task
from tests.support.launch import evaluate, train


def task(name):
    return "--task", own_task(name, "own_tasks"), *EXACT


@pytest.fixture
def weather(tmp_path):
    rows = "".join(f"{heat / 10},{int(heat % 7 > 2)}\n" for heat in range(-15, 15))
    (tmp_path / "weather.csv").write_text(f"heat,rain\n{rows}")
    return "--train_data", tmp_path / "weather.csv", "--eval_share", 0.5, "--max_steps", 2


def test_a_text_task_trains_only_its_own_loss_and_a_copied_reference_is_not_scored(tiny, tmp_path):
    run = train(tmp_path / "run", *tiny.job("dpo"), *task("Preferences"), "--max_steps", 2).ok()
    assert run.steps[0]["loss"] == pytest.approx(math.log(2)) and "loss_model_aux" not in run.steps[0]
    evaluate(tmp_path / "again", "--model", run.folder).refused("frozen model", "self.starting_model(model)")


def test_a_frozen_model_inside_the_trained_one_is_refused(tiny, tmp_path):
    train(tmp_path, *tiny.job("dpo"), *task("ReferenceInside")).refused("`reference`", "build_companion")


def test_a_layer_that_a_text_task_adds_is_restored_or_refused(tiny, tmp_path):
    job = *tiny.job("classifier"), *task("OwnHead"), "--max_steps", 3
    run = train(tmp_path / "run", *job).ok()
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)
    train(tmp_path / "lora", *job, "--lora").refused("`head` learns would be lost")


@pytest.mark.parametrize(
    "returned", ['{"ce": super().loss(logits, batch), "size": size}', "super().loss(logits, batch) + size"]
)
@pytest.mark.parametrize(("name", "base"), [("causal-lm", "CausalLM"), ("chat", "Chat")])
def test_perplexity_is_of_the_cross_entropy_alone(tiny, tmp_path, name, base, returned):
    (tmp_path / "mine.py").write_text(
        f"from evenstep.tasks import {base}\n"
        f"class Mine({base}):\n"
        "    def loss(self, logits, batch):\n"
        "        size = (logits.square().mean(dim=2) * (batch['labels'] >= 0)).sum(dim=1)\n"
        f"        return {returned}\n"
    )
    job = *tiny.job(name), *EXACT, "--task", f"{tmp_path}/mine.py:Mine", "--max_steps", 1
    run = train(tmp_path / "run", *job).ok()
    plain = evaluate(tmp_path / "plain", "--model", run.folder, "--task", name).ok()
    assert run.metrics["perplexity"] == pytest.approx(math.exp(plain.metrics["loss"]), rel=1e-5)
    assert run.metrics["loss"] > plain.metrics["loss"] + 0.1


def test_a_loss_per_pixel_and_a_loss_per_image_add_up_as_in_a_plain_script(tmp_path):
    flags = *task("CountedDice"), "--batch_size", 7, "--max_steps", 2, "--max_grad_norm", 0
    run = train(tmp_path / "one", *flags, "--lr_scheduler_type", "constant").ok()

    def losses(model, count):
        images, truth = own_tasks.masks(count)
        pixels = functional.cross_entropy(output := model(images), truth, ignore_index=own_tasks.VOID)
        right = (output.argmax(dim=1) == truth)[truth != own_tasks.VOID]
        return pixels, own_tasks.dice_loss(output, truth).mean(), right.float().mean()

    torch.manual_seed(42)
    optimizer = torch.optim.SGD((model := torch.nn.Conv2d(1, 3, 1)).parameters(), 0.05)
    for line in run.steps:
        pixels, dice, _ = losses(model, 7)
        assert [line["loss_pixels"], line["loss_dice"]] == pytest.approx(
            [pixels.item(), dice.item()], rel=1e-5
        )
        (pixels + dice).backward()
        optimizer.step()
        optimizer.zero_grad()
    scores = [run.metrics[name] for name in ("loss_pixels", "loss_dice", "accuracy")]
    assert scores == pytest.approx([one.item() for one in losses(model, 5)], rel=1e-5)
    assert run.predictions[0]["prediction"] is None  # a mask is scored, but not written
    assert_same_run(train(tmp_path / "two", *flags, "--lr_scheduler_type", "constant", processes=2), run)


@pytest.mark.parametrize(
    ("name", "words"), [("Dice", ["CrossEntropyLoss counts", "loss_counts"]), ("MiscountedDice", ["`dise`"])]
)
@pytest.mark.parametrize("check", [[], ["--check"]])
def test_named_losses_whose_counts_are_in_doubt_are_refused(tmp_path, name, words, check):
    train(tmp_path / "run", *task(name), *check).refused(*words)


def test_a_label_column_may_have_any_key(tmp_path, weather):
    run = train(tmp_path / "run", *task("Weather"), *weather, "--metrics", "recall", "pearson").ok()
    true, predicted = ([line[key] for line in run.predictions] for key in ("label", "prediction"))
    assert run.metrics["accuracy"] == pytest.approx(sum(map(int.__eq__, true, predicted)) / 15)
    assert run.metrics["recall"] == pytest.approx(recall_score(true, predicted, average="macro"))
    assert len(set(predicted)) == 1 and run.metrics["pearson"] is None and "is undefined" in run.output


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("WithoutLabels", [], ["can't give `accuracy`", "has a `label`"]),
        ("WithoutLabels", ["--check"], ["can't give `accuracy`"]),
        ("MeasuringAlone", ["--metrics", "f1"], ["can't give `f1`", "super().measure"]),
        ("Mistyped", [], ["Could not load the metric './acuracy.py'"]),
        ("Weather", ["--metrics", "roc_auc"], ["roc_auc cannot score", "`probabilities`"]),
        ("Weather", ["--metrics", "wer"], ["wer cannot score"]),
        ("Weather", ["--metrics", "f1", "--eval_share", 0], ["--metrics needs rows"]),
        ("Weather", ["--label_smoothing_factor", 0.1], ["--label_smoothing_factor does nothing"]),
    ],
)
def test_what_cannot_be_produced_is_refused_before_training(tmp_path, weather, name, flags, words):
    train(tmp_path / "run", *task(name), *weather, *flags).refused(*words)
    assert not (tmp_path / "run").exists()


def test_roc_auc_ranks_by_the_probabilities_of_all_classes(tiny, tmp_path):
    job = *tiny.job(needs("text-classification"), held=15), *EXACT, "--max_steps", 1
    run = train(tmp_path, *job, "--metrics", "roc_auc").ok()
    true, each = ([line[key] for line in run.predictions] for key in ("label", "probabilities"))
    assert run.metrics["roc_auc"] == pytest.approx(roc_auc_score(true, each, multi_class="ovr"))


def test_a_dataset_task_predicts_for_items_without_targets(tmp_path, weather):
    run = train(tmp_path / "run", *task("WeatherItems"), *weather).ok()
    (tmp_path / "new.csv").write_text("heat\n-9\n0.5\n9\n")
    new = evaluate(
        tmp_path / "new", "--model", run.folder, "--eval_data", tmp_path / "new.csv", processes=2
    ).ok()
    logits = torch.tensor([[-9], [0.5], [9]]) @ run.weights["weight"].T + run.weights["bias"]
    assert [line["prediction"] for line in new.predictions] == logits.argmax(dim=1).tolist()
    assert [line["probability"] for line in new.predictions] == pytest.approx(
        logits.softmax(1).amax(1).tolist()
    )
    assert sorted(path.name for path in new.folder.iterdir()) == ["predictions.csv", "predictions.jsonl"]
    assert (
        (new.folder / "predictions.csv").read_text("utf-8-sig").startswith("item,prediction,probability\n0,")
    )
    flags = *task("WeatherItems"), *weather, "--eval_data", tmp_path / "new.csv"
    train(tmp_path / "unscored", *flags).refused("has no labels")
