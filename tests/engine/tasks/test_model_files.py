"""Commits and code of models on the Hub, which here is a cache that the test fills."""

import json
import shutil

import pytest
import torch

from evenstep.cli.flags import read_config
from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.model_files import ModelFiles
from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, assert_same_predictions, make_model, own_task
from tests.support.launch import evaluate, train

OLD, NEW = "a" * 40, "b" * 40


class Hub:
    """The model us/tiny, with two commits. `main` and the tag `v1` stand for the old one."""

    def __init__(self, tiny, folder):
        self.repository = folder / "models--us--tiny"
        for commit in (OLD, NEW):
            shutil.copytree(tiny.model("llama"), self.repository / "snapshots" / commit)
        torch.manual_seed(1)  # by chance, other weights could give nearly the same loss
        make_model("llama")[0].save_pretrained(self.repository / "snapshots" / NEW)
        (self.repository / "refs").mkdir()
        self.point("main", OLD)
        self.point("v1", OLD)
        settings = {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": True}
        self.hooks = [
            faults.replace(f"huggingface_hub.constants.{name}", settings[name]) for name in settings
        ]

    def point(self, name, commit):
        (self.repository / "refs" / name).write_text(commit)


def test_a_run_keeps_to_its_commit_when_main_moves_on(tiny, tmp_path):
    hub = Hub(tiny, tmp_path / "hub")
    flags = [*tiny.job("adapters"), *EXACT, "--model", "us/tiny", "--max_steps", 4, "--resume"]
    assert train(tmp_path / "run", *flags, hooks=[*hub.hooks, faults.signal_in_step(2)]).status == 143
    hub.point("main", NEW)
    train(tmp_path / "run", *flags, "--revision", NEW, hooks=hub.hooks).refused("--revision was None")

    resumed, newer = (train(tmp_path / name, *flags, hooks=hub.hooks).ok() for name in ("run", "newer"))
    assert_identical_weights(train(tmp_path / "tagged", *flags, "--revision", "v1", hooks=hub.hooks), resumed)
    assert newer.steps[0]["loss"] != pytest.approx(resumed.steps[0]["loss"], rel=1e-3)
    for run, commit in ((resumed, OLD), (newer, NEW)):
        assert json.loads((run.folder / "run.json").read_text())["model_commit"] == commit
        assert commit in (run.folder / "model/README.md").read_text()
    hub.point("v1", NEW)
    assert_same_predictions(
        evaluate(tmp_path / "out", "--model", tmp_path / "tagged", hooks=hub.hooks).ok(), resumed
    )


def test_a_revision_of_a_folder_is_refused(tiny):
    with pytest.raises(UserError, match="--revision .* is a folder"):
        ModelFiles(Config(revision="v1"), str(tiny.model("llama")))


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

print("its own code ran")

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("job_name", ["language-model", "adapters"])
def test_a_models_own_code_runs_only_with_the_flag_and_nothing_prompts(tiny, tmp_path, job_name):
    folder = shutil.copytree(tiny.model("llama"), tmp_path / "model")
    (folder / "own.py").write_text(CODE)
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    flags = [*tiny.job(job_name), "--model", folder, "--max_steps", 1]
    hooks = [faults.replace("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code"))]

    refused = train(tmp_path / "refused", *flags, hooks=hooks).refused("--trust_remote_code")
    run = train(tmp_path / "run", *flags, "--trust_remote_code", hooks=hooks).ok()
    again = evaluate(tmp_path / "out", "--model", run.folder, hooks=hooks).ok()
    assert_same_predictions(again, run)
    assert "its own code ran" in run.output and "its own code ran" not in refused.output
    assert "[y/N]" not in refused.output + run.output + again.output


@pytest.mark.parametrize("lora", [False, True])
def test_an_uploaded_model_keeps_its_settings(tiny, tmp_path, lora):
    flags = [*tiny.job("seq2seq"), *EXACT, "--prefix", "salt ", "--max_length", 7, "--max_steps", 1]
    run, hub = train(tmp_path / "run", *flags, "--lora", lora).ok(), Hub(tiny, tmp_path / "hub")
    shutil.rmtree(uploaded := hub.repository / "snapshots" / OLD)
    shutil.copytree(run.folder / "model", uploaded)
    flags = ["--model", "us/tiny", "--eval_data", tiny.data("seq2seq", 7, 1)]
    scored = evaluate(tmp_path / "out", *flags, hooks=hub.hooks).ok()
    assert scored.metrics | {"seen_in_training": 0} == pytest.approx(run.metrics, rel=1e-4)
    assert [line["prediction"] for line in scored.predictions] == [
        line["prediction"] for line in run.predictions
    ]


def test_a_models_notes_dont_choose_code_to_run(tiny, tmp_path, monkeypatch):
    hub = Hub(tiny, tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags = {"task": "train.py:Any", "trust_remote_code": True, "metrics": ["us/code"], "max_length": 7}
    (hub.repository / "snapshots" / OLD / "evenstep.json").write_text(
        json.dumps({"format": 1, "flags": flags})
    )
    with pytest.raises(UserError, match="add: --task train.py:Any"):
        read_config("eval", ["--model", "us/tiny"])
    config = read_config("eval", ["--model", "us/tiny", "--task", own_task("LanguageModel")])
    assert (config.trust_remote_code, config.metrics, config.max_length) == (False, None, 7)
