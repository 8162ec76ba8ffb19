"""A model that is known to be the wrong one is neither scored nor trained on."""

import json
import shutil

import pytest
import transformers
import yaml

from tests.support.encoding import saved
from tests.support.jobs import make_model, needs
from tests.support.launch import evaluate, train


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("text-classification", "llama"),
        ("token-classification", "gpt2"),
        ("text-classification", "bare"),
        ("causal-lm", "bare-llama"),
    ],
)
def test_a_random_head_is_not_scored(tiny, tmp_path, task, model):
    whole, tokenizer = make_model("llama" if "llama" in model else "bert")
    whole.config.tie_word_embeddings = False
    folder = saved(tmp_path / "bare", whole.base_model, tokenizer) if "bare" in model else tiny.model(model)
    flags = ["--task", needs(task), "--model", folder, "--eval_data", tiny.data(task, 3)]
    evaluate(tmp_path / "out", *flags).refused("has no weights for", "it first")
    assert not (tmp_path / "out/metrics.json").exists()


@pytest.fixture
def adapter(tiny, tmp_path):
    base = shutil.copytree(tiny.model("llama"), tmp_path / "base")
    return train(tmp_path / "first", *tiny.job("lora"), "--model", base, "--max_steps", 1).ok().folder


def test_an_adapter_is_refused_on_a_base_with_other_weights(adapter, tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", tmp_path / "base")
    evaluate(tmp_path / "out", "--model", adapter).refused("has changed since the adapter")
    train(tmp_path / "second", *tiny.job("chat"), "--model", adapter).refused("has changed since the adapter")


@pytest.mark.parametrize("flags", [[], ["--lora", "--lora_r", 4]])
def test_training_on_from_an_adapter_records_the_adapters_own_settings(adapter, tiny, tmp_path, flags):
    job = [*tiny.job("chat"), "--model", adapter, "--max_steps", 1, *flags]
    run = train(tmp_path / "second", *job).ok()
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    rank = json.loads((run.folder / "model/adapter_config.json").read_text())["r"]
    assert (config["lora"], config["lora_r"], rank) == (True, 8, 8) and "--merge_lora" in run.output
    assert ("--lora_r does nothing" in run.output) == bool(flags)
    train(run.folder, *job, "--resume", "--max_steps", 2).ok()


def test_an_adapter_serves_another_task_once_it_is_merged(adapter, tiny, tmp_path):
    job = [*tiny.job("text-classification"), "--model", adapter, "--max_steps", 1]
    train(tmp_path / "second", *job).refused("--resume --merge_lora")
    train(adapter, "--resume", "--merge_lora").ok()
    assert "accuracy" in train(tmp_path / "second", *job).ok().metrics


def test_nor_is_a_random_head_scored_on_class_numbers(tiny, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nsun,0\nrain,1\n")
    flags = ["--task", needs("text-classification"), "--model", tiny.model("llama")]
    evaluate(tmp_path / "out", *flags, "--eval_data", tmp_path / "rows.csv").refused("`score`", "random")
