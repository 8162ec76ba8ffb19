"""A large model is probed on one layer of each kind, and must get what the whole probe would find."""

import re

import peft
import pytest
import torch
import transformers

from evenstep.lib import abridging
from tests.support import faults
from tests.support.jobs import DROPPING, SHAPE, assert_identical_weights, make_tokenizer
from tests.support.launch import train

LAYERS = 7
TEXT = SHAPE | {"vocab_size": 32, "num_hidden_layers": LAYERS, "eos_token_id": 1, "bos_token_id": 1}
WINDOW_IN_LAYER_4 = ["sliding_attention" if number == 4 else "full_attention" for number in range(LAYERS)]
MODELS = {
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)),
    "one window": lambda: transformers.MinistralForCausalLM(
        transformers.MinistralConfig(
            **TEXT,
            intermediate_size=32,
            num_key_value_heads=2,
            head_dim=8,
            sliding_window=10,
            layer_types=WINDOW_IN_LAYER_4,
        )
    ),
}


def print_probed_layers():
    """Those that compute before the first step."""
    from evenstep.engine.model import building

    plain = building.add_fast_paths

    def add_fast_paths(module, *args, **kwargs):
        for name, part in module.named_modules():
            if name.endswith(".mlp"):
                part.register_forward_hook(
                    lambda *_, name=name: None if torch.is_grad_enabled() else print("ran", name)
                )
        plain(module, *args, **kwargs)

    building.add_fast_paths = add_fast_paths


@pytest.mark.parametrize(("name", "probed", "packs"), [("GPT-2", "06", True), ("one window", "046", False)])
def test_it_finds_what_the_whole_model_shows(tiny, tmp_path, name, probed, packs):
    torch.manual_seed(0)
    for part in (MODELS[name](), make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    flags = [*tiny.job("language-model"), "--model", tmp_path / "model", *DROPPING, "--max_steps", 2]
    as_large = faults.replace("evenstep.lib.abridging.LARGE", 0)
    run = train(tmp_path / "abridged", *flags, hooks=[as_large, print_probed_layers])
    whole = train(tmp_path / "whole", *flags).ok()
    assert_identical_weights(run, whole)
    found, expected = (
        re.findall(r"^(?:Fast|Result|Split) .*", one.output, re.MULTILINE) for one in (run, whole)
    )
    assert found == expected and ("not packing" not in run.output) == packs
    assert set(re.findall(r"ran \S+\.(\d)\.mlp", run.output.split("Result ")[0])) == set(probed)


def test_layers_that_differ_in_any_setting_all_run(monkeypatch):
    def repeats(rates):
        layers = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(rate)) for rate in rates)
        return len(abridging.repeated_layers(torch.nn.ModuleList(layers)))

    assert repeats([0.1] * 5) == 0  # it is small
    monkeypatch.setattr(abridging, "LARGE", 0)
    assert (repeats([0.1] * 5), repeats([0.1, 0.2, 0.3, 0.1, 0.1])) == (3, 1)


def test_layers_with_adapters_are_alike(monkeypatch):
    monkeypatch.setattr(abridging, "LARGE", 0)
    model = peft.get_peft_model(MODELS["one window"](), peft.LoraConfig(target_modules="all-linear"))
    assert len(abridging.repeated_layers(model)) == LAYERS - 3  # all but the first, the window and the last


def test_a_model_that_is_large_only_with_its_teacher_keeps_its_dropout_keyed(tiny, tmp_path):
    for part in (model := MODELS["GPT-2"](), make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    large = faults.replace(
        "evenstep.lib.abridging.LARGE", 1 + sum(map(torch.numel, model.transformer.h.parameters()))
    )
    flags = [*tiny.job("distillation"), "--model", tmp_path / "model", *DROPPING, "--max_steps", 1]
    assert "keyed by example" in train(tmp_path / "run", *flags, hooks=[large]).ok().output
