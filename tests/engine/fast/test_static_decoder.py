"""Decoding in fixed shapes, on the plain CPU. tests/engine/xla/test_decoding.py counts its compiles."""

import pytest
import torch

from evenstep.lib import abridging
from evenstep.lib.extensions import DECODING, Conditions
from tests.support.encoding import encoded
from tests.support.jobs import write_rows
from tests.support.talkers import talker


@pytest.fixture
def load(tiny, tmp_path):
    def load(name, kind, *flags, **settings):
        folder = talker(tmp_path / "model", name, kind, **settings)
        result = encoded(name, folder, tiny.data(name, 6), "--max_new_tokens", 12, *flags)
        return result.task, result.model(), list(result.split.examples.data)

    return load


def outcome(task, model, examples):
    return task.speed_up(model, Conditions(False, lambda: examples[0], fixed_shapes=True)).outcomes[DECODING]


@torch.no_grad()
def texts(task, model, examples, length=None):
    tokens = task.predict(model, None, task.collate(examples, length))
    return [task.decode({}, [one]) for one in tokens.tolist()]


def settings(*pairs):
    return ["--generation_settings", *pairs]


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        ("chat", "gpt2", settings("repetition_penalty=1.5", "suppress_tokens=[7]")),
        ("chat", "llama", ["--num_beams", 3, "--lora"]),
        ("chat", "llama", ["--num_beams", 2, *settings("min_length=14", "no_repeat_ngram_size=1")]),
        ("chat", "mistral", settings("min_new_tokens=12", "cache_implementation=static")),  # past its window
        ("seq2seq", "t5", ["--num_beams", 3, "--lora", *settings("encoder_no_repeat_ngram_size=2")]),
        ("seq2seq", "bart", settings("forced_bos_token_id=9", "no_repeat_ngram_size=2", "min_length=5")),
    ],
)
def test_the_text_is_the_models_own(load, name, kind, flags):
    task, model, examples = load(name, kind, *flags)
    for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=0.1)
    own = [texts(task, model, [example])[0] for example in examples]
    assert len({line["prediction"] for line in own}) > 3
    assert outcome(task, model, examples) is None
    assert texts(task, model, examples, 40) == own


@pytest.mark.parametrize(
    ("name", "kind", "depth"), [("chat", "llama", "num_hidden_layers"), ("seq2seq", "bart", "decoder_layers")]
)
def test_the_probe_passes_on_a_large_model_whose_layers_it_skips(load, monkeypatch, name, kind, depth):
    task, model, examples = load(name, kind, **{depth: 4})
    monkeypatch.setattr(abridging, "LARGE", 0)
    with abridging.abridged(model):
        assert abridging.repeated_layers(model) and outcome(task, model, examples) is None


def test_each_token_is_one_graph_until_all_rows_have_ended(load):
    task, model, examples = load(
        "chat", "llama", *settings("sequence_bias=[[[1], 99.0]]", "min_new_tokens=4")
    )
    outcome(task, model, examples)
    graphs = []
    task.fast_paths.run_graph = lambda: graphs.append(None)
    assert task.predict(model, None, task.collate(examples, 40)).shape == (6, 12)
    assert len(graphs) == 5


def test_keys_and_values_may_differ_in_type(load):
    task, model, examples = load("chat", "llama")
    outcome(task, model, examples)
    with torch.autocast("cpu", torch.bfloat16):
        assert any(line["prediction"] for line in texts(task, model, examples, 40))


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("mamba", {}, "has no static cache"),
        ("bart", {}, "other logits"),  # it counts the padding as positions
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "other logits"),
    ],
)
def test_a_model_that_cant_keeps_its_own_decoding(load, kind, config, reason):
    task, model, examples = load("chat", kind, **config)
    assert reason in outcome(task, model, examples) and not task.fast_paths.searcher


def test_a_python_number_that_changes_with_each_token_is_noticed(load):
    task, model, examples = load("chat", "llama")
    calls = iter(range(10**6))
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 0 * (logits * next(calls)))
    assert "step changes" in outcome(task, model, examples)


def test_a_task_that_also_runs_the_model_itself_is_noticed(load):
    task, model, examples = load("chat", "llama")
    shared = task.predict
    task.predict = lambda model, logits, batch: {
        "shared": shared(model, logits, batch),
        "own": model.generate(**batch["prompts"]),
    }
    assert "runs the model by itself" in outcome(task, model, examples) and not task.fast_paths.searcher


def test_a_prompt_without_an_answer_fits_its_examples_length(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [{"role": "user", "content": "sun rain"}]}])
    result = encoded("chat", tiny.model("llama"), rows, script="eval")
    (length,) = result.split.examples.lengths.tolist()
    batch = result.task.collate(list(result.split.examples.data), length)
    assert batch["prompts"]["input_ids"].shape == (1, length)
