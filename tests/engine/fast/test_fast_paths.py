"""Each fast path against the plain one."""

import copy
import random
import re
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.nn import functional

from evenstep.bases.fast import lm_head
from evenstep.bases.fast.first_token import only_at, probe_first_token
from evenstep.bases.fast.gelu import AnyShapeGELU, replace_gelus
from evenstep.bases.fast.packing import Packing, probe_packing
from evenstep.bases.fast.probing import Unfit, trying
from evenstep.lib.probing import left_as_found
from tests.support import faults
from tests.support.jobs import EXACT, SHAPE, assert_same_run, write_rows
from tests.support.launch import train


def build(kind, auto, **settings):
    torch.manual_seed(0)
    shape = {
        "vocab_size": 50,
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "pad_token_id": 1,
    }
    config = transformers.AutoConfig.for_model(kind, **shape, **SHAPE, **settings)
    return getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()


def with_gradients(logits, model):
    return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        ("bert", "SequenceClassification"),
        ("distilbert", "SequenceClassification"),
        ("roberta", "TokenClassification"),
        ("gpt2", "CausalLM"),
        ("llama", "CausalLM"),
    ],
)
@pytest.mark.parametrize("split_from", [1, 1000], ids=["attention by example", "masked rows"])
def test_packed_rows_give_the_same_outputs_and_gradients(monkeypatch, kind, auto, split_from):
    monkeypatch.setattr("evenstep.bases.fast.packing.LONG_ENOUGH_TO_SPLIT", split_from)
    model, lengths = build(kind, auto), [40, 3, 17, 1, 22, 8, 8]
    packing = probe_packing(model, 64, causal=auto == "CausalLM", on_cpu=True)
    real = torch.arange(40) < torch.tensor(lengths)[:, None]
    inputs = {"input_ids": torch.randint(2, 50, (7, 40)).masked_fill(~real, 1), "attention_mask": real.long()}
    results = []
    for logits in (model(**inputs).logits, packing.run(model, inputs, packing.indices(lengths, 40)).logits):
        results.append(with_gradients(logits[real] if logits.ndim == 3 else logits, model))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("mistral", "CausalLM", {"sliding_window": 16}),
        ("gpt2", "SequenceClassification", {}),
        ("bloom", "CausalLM", {}),
    ],
    ids=["a sliding window", "a head that reads the token ids", "no position ids"],
)
def test_a_model_that_packing_would_change_is_not_packed(kind, auto, settings):
    with pytest.raises(Unfit):
        probe_packing(build(kind, auto, **settings), 64, causal=auto == "CausalLM", on_cpu=True)


def test_long_examples_attend_one_by_one_also_with_checkpointing_and_shards(tiny, tmp_path):
    rows = [{"text": "sun rain hill " * (17 + n % 4) + "road"} for n in range(9)]
    flags = [*tiny.job("causal-lm"), *EXACT, "--train_data", write_rows(tmp_path / "rows.jsonl", rows)]
    plain = train(tmp_path / "plain", *flags, "--fast_paths", "false").ok()
    for name, hooks in (("ddp", []), ("fsdp", [faults.fsdp_on_cpu()])):
        run = train(tmp_path / name, *flags, "--gradient_checkpointing", processes=2, hooks=hooks)
        assert_same_run(run, plain)


def test_packing_leaves_little_padding_and_off_the_cpu_few_shapes():
    rng = random.Random(0)
    batches = [[rng.randint(3, 60) for _ in range(32)] for _ in range(200)]
    for on_cpu, most_padding in ((True, 1.05), (False, 1.1)):
        layout = Packing(causal=False, first_position=0, on_cpu=on_cpu).indices
        shapes = [layout(lengths, 60)["take"].shape for lengths in batches]
        assert sum(shape.numel() for shape in shapes) < most_padding * sum(map(sum, batches))
    assert len(set(shapes)) < 20


@pytest.mark.parametrize(
    ("bias", "frozen", "tokens"), [(False, False, 23), (True, False, 23), (False, True, 23), (True, False, 0)]
)
@pytest.mark.parametrize("chunk", [200, 10**6], ids=["three chunks", "one chunk"])
def test_the_chunked_head_matches_cross_entropy(monkeypatch, bias, frozen, tokens, chunk):
    monkeypatch.setattr(lm_head, "LOGITS_IN_A_CHUNK", chunk)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 50, bias=bias).requires_grad_(not frozen)
    hidden, targets = (torch.randn(tokens, 8) * 30).requires_grad_(), torch.randint(50, (tokens,))
    targets[20:] = -100
    wanted = [hidden, *(weight for weight in head.parameters() if not frozen)]
    results = [
        (losses, torch.autograd.grad((losses * 0.3).sum(), wanted))
        for losses in (
            lm_head.token_losses(hidden, head, targets),
            functional.cross_entropy(head(hidden), targets, reduction="none"),
        )
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
    with torch.no_grad():
        evaluated = lm_head.token_losses(hidden, head, targets)
    torch.testing.assert_close(evaluated, results[1][0], atol=1e-5, rtol=1e-5)


def test_the_heads_gradient_does_not_overflow_in_fp16():
    """Short lines have many end tokens, and a trained model has features in the hundreds."""
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(8, 50), torch.zeros(1000, dtype=torch.long)
    hidden = torch.randn(1000, 8) + torch.eye(8)[0] * 200
    head.weight.data[:, 0] = 0
    expected = torch.autograd.grad(functional.cross_entropy(head(hidden), targets), head.parameters())
    with torch.autocast("cpu", torch.float16):
        loss = lm_head.token_losses(hidden, head, targets).mean()
    assert expected[0].abs().max() * 1000 > 65504
    torch.testing.assert_close(torch.autograd.grad(loss, head.parameters()), expected, rtol=2e-3, atol=1e-3)


def test_the_chunked_head_refuses_unequal_weights():
    losses = lm_head.token_losses(torch.randn(2, 8), torch.nn.Linear(8, 50), torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="--fast_paths false"):
        (losses * torch.tensor([1.0, 2.0])).sum().backward()


@pytest.mark.parametrize(
    ("kind", "settings", "plain"),
    [
        ("gpt2", {}, True),
        ("llama", {}, True),
        ("cohere", {}, False),
        ("gemma2", {"final_logit_softcapping": 1000.0}, False),
    ],
)
def test_a_head_that_scales_or_caps_its_logits_is_not_chunked(kind, settings, plain):
    model = build(kind, "CausalLM", **settings)
    with nullcontext() if plain else pytest.raises(Unfit, match="caps"):
        lm_head.probe_head(model, lambda inputs: model(**inputs).logits)


@pytest.mark.parametrize(
    ("kind", "head", "gelu"), [("bert", "MaskedLM", AnyShapeGELU), ("gpt2", "CausalLM", torch.nn.GELU)]
)
def test_a_replaced_gelu_is_the_same_function(kind, head, gelu):
    model, ids = build(kind, head), torch.arange(2, 20)[None]
    swapped = copy.deepcopy(model)
    replace_gelus(swapped, on_cpu=True)
    assert gelu in set(map(type, swapped.modules())) - set(map(type, model.modules()))
    results = [with_gradients(one(ids).logits, one) for one in (swapped, model)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra"])
def test_a_last_layer_on_first_tokens_gives_the_same_outputs_and_gradients(kind):
    model = build(kind, "SequenceClassification")
    names, ids = probe_first_token(model), torch.randint(2, 50, (3, 11))
    assert len(names) == 4  # all but the key's and the value's
    with only_at(torch.tensor([0, 11, 22]), model, names):
        spared = with_gradients(model(ids).logits, model)
    torch.testing.assert_close(spared, with_gradients(model(ids).logits, model))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "albert", "bert that takes a mean"])
def test_a_model_that_needs_its_other_tokens_is_spared_nothing(kind):
    model = build(kind.split()[0], "SequenceClassification")
    if "mean" in kind:
        model.bert.pooler.register_forward_pre_hook(lambda module, args: args[0].mean(dim=1, keepdim=True))
    with pytest.raises(Unfit, match="other tokens"):
        probe_first_token(model)


def test_a_probe_leaves_the_model_as_it_was_and_keeps_the_reason_why_it_failed():
    model = build("big_bird", "SequenceClassification", bos_token_id=2, eos_token_id=3, sep_token_id=4)
    model.norm, outcomes = torch.nn.BatchNorm1d(1), {}
    parts, random_state = list(model.modules()), torch.get_rng_state()
    with trying("a trial", outcomes, model):
        model(torch.full((1, 5), 9))
        model.norm(torch.rand(2, 1))
        assert model.bert.attention_type == "original_full"
        model(torch.full((1, 5), 999))
    assert re.fullmatch(
        r"the probe raised IndexError at modeling_big_bird.py, line \d+: index .*", *outcomes.values()
    )
    assert model.bert.attention_type == "block_sparse" and list(model.modules()) == parts
    assert model.norm.num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), random_state)


def test_a_model_that_rewrites_its_weights_to_evaluate_is_the_same_after_a_probe():
    model, ids = build("rwkv", "CausalLM", rescale_every=1).train(), torch.arange(2, 20)[None]
    expected = model(ids).logits
    with left_as_found(model):
        model.eval()(ids)
    torch.testing.assert_close(model.train()(ids).logits, expected)


def test_an_adapter_on_the_values_is_not_spared_while_it_is_still_zero():
    peft = pytest.importorskip("peft")
    model = build("bert", "SequenceClassification")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["query", "value"]))
    names = probe_first_token(model.eval())
    assert any("query.lora_A" in name for name in names) and not any("value" in name for name in names)


def test_rows_of_one_length_and_recomputed_layers_train_as_on_the_plain_path(tiny, tmp_path):
    rows = [{"text": text, "label": text[0]} for text in ["sun rain", "hill road", "sun hill"] * 3]
    flags = [*tiny.job("text-classification"), *EXACT, "--train_data", write_rows(tmp_path / "r.jsonl", rows)]
    flags += ["--eval_data", tmp_path / "r.jsonl"]
    plain = train(tmp_path / "plain", *flags, "--fast_paths", "false").ok()
    assert_same_run(train(tmp_path / "fast", *flags), plain)
    assert_same_run(train(tmp_path / "recomputed", *flags, "--gradient_checkpointing"), plain)


@pytest.mark.parametrize("name", ["text-classification", "causal-lm", "lora"])
def test_a_run_is_the_same_with_the_fast_paths_off(tiny, tmp_path, name):
    flags = [*tiny.job(name), *EXACT, "--max_steps", 3]
    fast, plain = train(tmp_path / "a", *flags), train(tmp_path / "b", *flags, "--fast_paths", "false").ok()
    assert_same_run(fast, plain)
    assert "packed" in fast.output and fast.steps[0]["padded_tokens"] < plain.steps[0]["padded_tokens"]
