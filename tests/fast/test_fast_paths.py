"""Each fast path against the plain one."""

import copy
import random

import pytest
import torch
import transformers
from torch.nn import functional

from evenstep.fast import lm_head
from evenstep.fast.kernels import fuse_activations
from evenstep.fast.packing import layout, probe_packing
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
    monkeypatch.setattr("evenstep.fast.packing.LONG_ENOUGH_TO_SPLIT", split_from)
    model, lengths = build(kind, auto), [40, 3, 17, 1, 22, 8, 8]
    packing = probe_packing(model, 64, causal=auto == "CausalLM")
    real = torch.arange(40) < torch.tensor(lengths)[:, None]
    inputs = {"input_ids": torch.randint(2, 50, (7, 40)).masked_fill(~real, 1), "attention_mask": real.long()}
    results = []
    for logits in (model(**inputs).logits, packing.run(model, inputs, layout(lengths, 40)).logits):
        logits = logits[real] if logits.ndim == 3 else logits
        results.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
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
    assert probe_packing(build(kind, auto, **settings), 64, causal=auto == "CausalLM") is None


def test_long_examples_attend_one_by_one_also_with_checkpointing_and_shards(tiny, tmp_path):
    rows = [{"text": "sun rain hill " * (17 + n % 4) + "road"} for n in range(9)]
    flags = [*tiny.job("causal-lm"), *EXACT, "--train_data", write_rows(tmp_path / "rows.jsonl", rows)]
    plain = train(tmp_path / "plain", *flags, "--fast_paths", "false").ok()
    for name, hooks in (("ddp", []), ("fsdp", [faults.fsdp_on_cpu()])):
        run = train(tmp_path / name, *flags, "--gradient_checkpointing", processes=2, hooks=hooks)
        assert_same_run(run, plain)

    model, lengths = build("gpt2", "CausalLM"), [60, 50]
    packing = probe_packing(model, 64, causal=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        packing.run(model, {"input_ids": torch.full((2, 60), 5)}, layout(lengths, 60))
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert [call.input_shapes[0][2] for call in calls] == lengths * 2


def test_packing_leaves_little_padding():
    rng = random.Random(0)
    batches = [[rng.randint(3, 60) for _ in range(32)] for _ in range(20)]
    assert sum(layout(lengths, 60)["take"].numel() for lengths in batches) < 1.05 * sum(map(sum, batches))


@pytest.mark.parametrize(
    ("bias", "frozen", "tokens"), [(False, False, 23), (True, False, 23), (False, True, 23), (True, False, 0)]
)
def test_the_chunked_head_matches_cross_entropy(monkeypatch, bias, frozen, tokens):
    monkeypatch.setattr(lm_head, "LOGITS_IN_A_CHUNK", 200)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 50, bias=bias).requires_grad_(not frozen)
    hidden, targets = (torch.randn(tokens, 8) * 30).requires_grad_(), torch.randint(50, (tokens,))
    wanted = [hidden, *(weight for weight in head.parameters() if not frozen)]
    results = [
        (losses, torch.autograd.grad((losses * 0.3).sum(), wanted))
        for losses in (
            lm_head.token_losses(hidden, head, targets),
            functional.cross_entropy(head(hidden), targets, reduction="none"),
        )
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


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
    assert lm_head.head_is_plain(build(kind, "CausalLM", **settings)) == plain


def test_the_fused_activation_is_the_same_function():
    model, ids = build("gpt2", "CausalLM"), torch.arange(2, 20)[None]
    fused = copy.deepcopy(model)
    fuse_activations(fused)
    assert isinstance(fused.transformer.h[0].mlp.act, torch.nn.GELU)
    torch.testing.assert_close(fused(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["text-classification", "causal-lm", "lora"])
def test_a_run_is_the_same_with_the_fast_paths_off(tiny, tmp_path, name):
    flags = [*tiny.job(name), *EXACT, "--max_steps", 3]
    fast, plain = train(tmp_path / "a", *flags), train(tmp_path / "b", *flags, "--fast_paths", "false").ok()
    assert_same_run(fast, plain)
    assert "packed" in fast.output and fast.steps[0]["padded_tokens"] < plain.steps[0]["padded_tokens"]
