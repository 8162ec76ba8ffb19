"""The keyed draws against torch's own: their arguments, their distributions and their independence."""

import itertools
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from evenstep.engine.randomness import attention
from evenstep.engine.randomness.draws import Draws, Layout, Site
from evenstep.engine.randomness.hashing import keys_for, mix
from evenstep.engine.randomness.keying import Keying

KINDS = ("dropout", "attention", "uniform", "normal", "integer")
RATE = 0.1


@contextmanager
def keyed(ids, model=None, seed=0, step=0):
    model = model or nn.Identity()
    names = ["", *(name for name, _ in model.named_modules(prefix="model"))]
    layout = Layout({Site(*site): 0 for site in itertools.product(names, KINDS, range(1, 6))})
    keying = Keying(Draws(layout), lambda: None)
    with keying.following(model), keying.micro_batch(keys_for(seed, step, ids)):
        yield
    assert not keying.escaped


def attention_mask(examples, heads, tokens):
    """With even weights and a one-hot value for each key, the output shows what was dropped."""
    zeros, values = torch.zeros(examples, heads, tokens, 4), torch.eye(tokens).expand(examples, heads, -1, -1)
    return functional.scaled_dot_product_attention(zeros, zeros, values, dropout_p=RATE)


class Layer(nn.Module):
    def forward(self, draw):
        return torch.stack([draw(), draw()]) == 0


@pytest.mark.parametrize(
    "draw",
    [lambda: functional.dropout(torch.ones(6, 4, 48, 48), RATE), partial(attention_mask, 6, 4, 48)],
    ids=["dropout", "attention"],
)
def test_masks_have_their_rate_and_no_correlation_along_any_axis(draw):
    model, masks = nn.ModuleList(Layer() for _ in range(4)), []
    for seed, step in itertools.product(range(2), range(8)):
        with keyed(range(6), model, seed, step):
            masks.append(torch.stack([layer(draw) for layer in model]))
    masks = torch.stack(masks).unflatten(0, (2, 8))
    axes = ("seed", "step", "layer", "call", "example", "head", "query", "key")
    assert masks.ndim == len(axes)
    standard = (masks.float() - RATE) / math.sqrt(RATE * (1 - RATE))
    assert abs(standard.mean()) * math.sqrt(standard.numel()) < 4

    for axis, name in enumerate(axes):
        by_index = standard.movedim(axis, 0).flatten(1)
        count, size = by_index.shape
        # Each is standard normal for independent masks: every index's rate, and every pair's correlation.
        pairs = (by_index @ by_index.T)[tuple(torch.triu_indices(count, count, 1))] / math.sqrt(size)
        assert pairs.abs().max() < 4.5 and by_index.sum(dim=1).abs().max() / math.sqrt(size) < 4.5, name
        # The drops in one line along the axis vary as a binomial's do.
        assert standard.sum(dim=axis).var() == pytest.approx(count, rel=0.02), name
    corners = (
        standard[..., ::2, ::2]
        * standard[..., 1::2, ::2]
        * standard[..., ::2, 1::2]
        * standard[..., 1::2, 1::2]
    )
    assert (
        abs(corners.mean()) * math.sqrt(corners.numel()) < 4
    )  # though each is a row's hash times a column's


def test_the_hash_is_lowbias32():
    def reference(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    numbers = [0, 1, -1, 2**31 - 1, -(2**31), -123456789, 987654321]
    found = mix(torch.tensor(numbers, dtype=torch.int32)).tolist()
    assert [one % 2**32 for one in found] == [reference(one % 2**32) for one in numbers]


SIZE = (50, 400)
FUNCTIONS = {
    "rand": lambda: torch.rand(*SIZE),
    "rand in 16 bits": lambda: torch.rand(SIZE, dtype=torch.bfloat16),
    "rand_like": lambda: torch.rand_like(torch.empty(SIZE, dtype=torch.float64)),
    "uniform_": lambda: torch.empty(SIZE).uniform_(-2, to=3),
    "randn": lambda: torch.randn(size=SIZE, requires_grad=True),
    "randn_like": lambda: torch.randn_like(torch.empty(SIZE)),
    "normal_": lambda: torch.empty(SIZE).normal_(1, std=2),
    "normal of tensors": lambda: torch.normal(torch.ones(SIZE), torch.full(SIZE, 3.0)),
    "normal of a size": lambda: torch.normal(2, 3, size=SIZE),
    "bernoulli": lambda: torch.bernoulli(torch.full(SIZE, 0.3)),
    "bernoulli_": lambda: torch.empty(SIZE, dtype=torch.bool).bernoulli_(0.8),
    "randint": lambda: torch.randint(7, SIZE),
    "randint from": lambda: torch.randint(-3, high=4, size=SIZE, dtype=torch.int32),
    "dropout in place": lambda: functional.dropout(torch.ones(SIZE), 0.5, inplace=True),
    "dropout2d": lambda: functional.dropout2d(torch.ones(*SIZE, 2, 2), 0.5).mean(dim=(2, 3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_type_and_its_distribution(name):
    torch.manual_seed(0)
    with keyed(range(SIZE[0])):
        ours = FUNCTIONS[name]()
    theirs = FUNCTIONS[name]()
    assert (ours.shape, ours.dtype, ours.requires_grad) == (theirs.shape, theirs.dtype, theirs.requires_grad)
    assert stats.ks_2samp(*(x.detach().double().flatten() for x in (ours, theirs))).pvalue > 0.001
    assert "rand" not in name.split("_")[0].split() or ours.max() < 1


@pytest.mark.parametrize("fused", [False, True], ids=["scores written out", "in a fused kernel"])
@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "added"])
def test_attention_is_dropout_on_torchs_own_weights(monkeypatch, fused, masking):
    monkeypatch.setattr(attention, "FUSES_DROPOUT", ("cpu",) * fused)
    torch.manual_seed(0)
    inputs = query, key, value = [torch.randn(3, heads, 7, 8, requires_grad=True) for heads in (4, 2, 2)]
    visible = torch.rand(3, 1, 7, 7) < 0.7
    visible[0, 0, 2] = False  # a query that sees nothing
    masks = {"boolean": visible, "added": torch.randn(3, 1, 7, 7).masked_fill(~visible, -math.inf)}
    settings = {
        "attn_mask": masks.get(masking),
        "is_causal": masking == "causal",
        "scale": 0.3,
        "enable_gqa": True,
    }
    with keyed(range(3)):
        keep = attention_mask(3, 4, 7) * 7
    with keyed(range(3)), torch.profiler.profile() as profile:
        ours = functional.scaled_dot_product_attention(*inputs, dropout_p=RATE, **settings)
    weights = functional.scaled_dot_product_attention(query, key, torch.eye(7).expand(3, 2, 7, 7), **settings)
    theirs = (weights * keep) @ value.repeat_interleave(2, dim=1)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.square().sum(), inputs)) for x in (ours, theirs)))
    assert (keep == 0).any() and any("flash_attention" in event.name for event in profile.events()) == fused


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"kdim": 6, "vdim": 6, "bias": False}, {"batch_first": True}], ids=str
)
def test_multihead_attention_is_torchs_own_with_the_same_mask(monkeypatch, settings, need_weights):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(8, 2, dropout=RATE, **settings)
    query, other = torch.randn(5, 5, 8), torch.randn(5, 5, layer.kdim)
    masks = {
        "attn_mask": torch.rand(10, 5, 5).triu(1) > 0.5,
        "key_padding_mask": torch.ones(5, 5).triu(2) > 0,
    }
    with keyed(range(5)):
        keep = attention_mask(5, 2, 5).flatten(0, 1) * 5
    with keyed(range(5)):
        ours = layer(query, other, other, need_weights=need_weights, **masks)
    monkeypatch.setattr(functional, "dropout", lambda weights, p: weights * keep)
    output, weights = layer(query, other, other, **masks)
    torch.testing.assert_close(ours, (output, weights if need_weights else None))
