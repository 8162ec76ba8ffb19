import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch.nn import functional

from tests.support.jobs import EXACT, assert_same_run, line_job
from tests.support.launch import Group, evaluate, run_main, train
from tests.support.plain import losses_and_norms, plain_loop

SHORT = (*EXACT, "--batch_size", 5, "--max_steps", 3)


@pytest.mark.parametrize("task", ["text-classification", "causal-lm"])
def test_label_smoothing_is_torchs(tiny, tmp_path, task):
    def smoothed(logits, labels):
        pair = (logits[:-1], labels[1:]) if task == "causal-lm" else (logits, labels)
        return functional.cross_entropy(*pair, reduction="sum", label_smoothing=0.2)

    run = train(tmp_path / "run", *tiny.job(task), *SHORT, "--label_smoothing_factor", 0.2).ok()
    logged, _ = plain_loop(
        tiny, task, 11, 3, lambda m: torch.optim.SGD(m.parameters(), 0.05), loss_of=smoothed
    )
    assert losses_and_norms(run) == pytest.approx(logged, rel=1e-4)
    plain = evaluate(tmp_path / "plain", "--model", run.folder, "--label_smoothing_factor", 0).ok()
    assert plain.metrics["loss"] != pytest.approx(run.metrics["loss"], rel=1e-3)
    assert plain.metrics.get("perplexity", 1) == pytest.approx(run.metrics.get("perplexity", 1), rel=1e-5)


def test_lora_dropout_is_apart_from_the_models_and_exact(tiny, tmp_path):
    job = *tiny.job("adapters"), *SHORT
    plain, run = (
        train(tmp_path / "plain", *job).ok(),
        train(tmp_path / "one", *job, "--lora_dropout", 0.5).ok(),
    )
    assert run.steps[0]["grad_norm"] != pytest.approx(plain.steps[0]["grad_norm"], rel=1e-2)
    assert json.loads((run.folder / "model/adapter_config.json").read_text())["lora_dropout"] == 0.5
    assert_same_run(train(tmp_path / "two", *job, "--lora_dropout", 0.5, processes=2), run)
    train(tmp_path / "whole", *job, "--lora", "false", "--lora_dropout", 0.5).refused("unless --lora")


@pytest.mark.parametrize("name", ["masked-lm", "sentence-embedding"])
def test_lora_works_for_any_text_task(tiny, tmp_path, name):
    run = train(tmp_path / "run", *tiny.job(name), *SHORT, "--lora", "--learning_rate", 0.5).ok()
    assert any("lora_B" in key and weight.any() for key, weight in run.weights.items())
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)


def test_a_named_run_has_its_settings_and_final_metrics_in_hparams(tmp_path):
    flags = *line_job(tmp_path)[:-1], "--report_to", "tensorboard", "--run_name", "<b>rate/0.055"
    Group(run_main, "train", *map(str, flags), cwd=tmp_path).wait().ok()
    (folder,) = tmp_path.glob("runs/*-b-rate-0.055")
    events = EventAccumulator(str(folder / "trackers/evenstep")).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["learning_rate"].number_value, settings["run_name"].string_value) == (
        0.055,
        "<b>rate/0.055",
    )
    final = json.loads((folder / "metrics.json").read_text())["loss"]
    assert [(e.step, e.value) for e in events.Scalars("final/loss")] == [(6, pytest.approx(final))]
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert "<h1>&lt;b&gt;rate/0.055</h1>" in (folder / "report.html").read_text()
