"""The shortcuts of the attention function. CUDA's kernel has a stand-in here, and is run in ../gpu."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from evenstep.bases.fast import attention
from evenstep.bases.fast.packing import probe_packing
from evenstep.bases.fast.probing import Unfit, trying
from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task
from evenstep.lib.extensions import Conditions
from tests.support.tiny_models import tiny_model

CPU, LENGTHS = torch.device("cpu"), [60, 3, 50, 100]
REAL = torch.arange(100) < torch.tensor(LENGTHS)[:, None]
INPUTS = {"input_ids": torch.arange(400).view(4, 100) % 37 + 2, "attention_mask": REAL.long()}


@pytest.fixture
def kernel(monkeypatch):
    """In place of the operator behind torch's `varlen_attn`, as its documentation describes it."""
    if "window_size" not in pytest.importorskip("torch.nn.attention.varlen").varlen_attn.__kwdefaults__:
        pytest.skip("this torch's varlen_attn is older")
    calls = []

    def stand_in(query, key, value, bounds, _, longest, __, causal, scale, *rest):
        lengths = bounds.diff().tolist()
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16 and bounds.dtype == torch.int32
        assert longest == max(lengths) and bounds[0] == 0
        calls.append(lengths)
        examples = zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in (query, key, value)))
        settings = {"is_causal": causal, "scale": scale}
        outputs = [functional.scaled_dot_product_attention(*example, **settings) for example in examples]
        return torch.cat(outputs, dim=1).transpose(0, 1), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", stand_in)
    return calls


def attended_lengths(work):
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    return [call.input_shapes[0][2] for call in calls]


def test_on_a_cpu_long_examples_attend_one_by_one():
    model = tiny_model("causal-lm", "llama", num_key_value_heads=2).eval()
    packing = probe_packing(model, 9, causal=True, on_cpu=True)
    assert attended_lengths(lambda: packing.run(model, INPUTS, packing.indices(LENGTHS, 100))) == LENGTHS * 2


def test_a_model_that_changes_its_mask_gets_that_mask_and_short_sequences():
    model = tiny_model("causal-lm", "llama").eval()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": changed(kwargs["attention_mask"])}),
            with_kwargs=True,
        )
    packing = probe_packing(model, 9, causal=True, on_cpu=True)
    assert attended_lengths(lambda: packing.run(model, INPUTS, packing.indices(LENGTHS, 100))) == [110] * 2
    with pytest.raises(Unfit, match="of its own"):
        attention.probe_varlen(packing.head_sizes, CPU, torch.bfloat16, causal=True)


def changed(mask):
    return None if mask is None else mask.clone()


@pytest.mark.parametrize(
    ("task", "kind", "settings"),
    [
        ("causal-lm", "llama", {"num_key_value_heads": 2}),
        ("causal-lm", "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("token-classification", "bert", {}),
    ],
)
def test_varlen_attention_gives_the_masks_outputs_and_gradients(kernel, task, kind, settings):
    model = tiny_model(task, kind, **settings).eval()
    packing, results = probe_packing(model, 9, causal=task == "causal-lm", on_cpu=False), []
    attention.probe_varlen(packing.head_sizes, CPU, torch.bfloat16, causal=packing.causal)
    kernel.clear()
    for packing.varlen in (False, True):
        with torch.autocast("cpu", torch.bfloat16):
            logits = packing.run(model, INPUTS, packing.indices(LENGTHS, 100)).logits[REAL].float()
        gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    assert kernel == [[100, 3, 25, 60, 50, 18]] * 2
    assert all((ours - masked).norm() < 0.03 * masked.norm() for masked, ours in zip(*results))


def test_dropout_and_float32_take_the_mask(kernel):
    model = tiny_model("causal-lm", "gpt2").eval()
    packing = probe_packing(model, 9, causal=True, on_cpu=False)
    packing.varlen, places = True, packing.indices(LENGTHS, 100)
    packing.run(model, INPUTS, places)
    with torch.autocast("cpu", torch.bfloat16):
        packing.run(model.train(), INPUTS, places)
        assert not kernel
        packing.run(model.eval(), INPUTS, places)
    assert kernel


def test_the_probe_refuses_a_kernel_that_is_wrong(kernel, monkeypatch):
    right, outcomes = torch.ops.torch_attn._varlen_attn, {}
    monkeypatch.setattr(
        torch.ops.torch_attn, "_varlen_attn", lambda q, *rest: right(q * 1 - q.detach() / 2, *rest)
    )
    with trying("varlen", outcomes, torch.nn.Identity()):
        attention.probe_varlen({8}, CPU, torch.bfloat16, causal=True)
    assert outcomes == {"varlen": "it gives other results on this device"}


def sped_up_in_bf16(tiny):
    task = make_task(read_config("train", map(str, tiny.job("language-model"))))
    task.config.precision = "bf16"
    conditions = Conditions(False, lambda: {"input_ids": [7, 8]}, device=CPU)
    return task.speed_up(task.build_model().eval(), conditions)


def test_a_task_takes_a_kernel_that_passes(tiny, kernel):
    paths = sped_up_in_bf16(tiny)
    assert paths.packing.varlen and paths.outcomes["varlen attention"] is None


def test_a_device_without_the_kernel_keeps_the_mask(tiny):
    paths = sped_up_in_bf16(tiny)
    assert paths.packs and not paths.packing.varlen and "raised" in paths.outcomes["varlen attention"]


def test_without_flash_attention_each_head_gets_its_own_keys(monkeypatch):
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True)
    tensors = [torch.randn(1, heads, 7, 8) for heads in (4, 2, 2)]
    expected = attention.attention(module, *tensors, None)[0]
    monkeypatch.setattr(attention, "lacks_flash", lambda query: True)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.testing.assert_close(attention.attention(module, *tensors, None)[0], expected)
    (call,) = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert call.input_shapes[:3] == [[1, 4, 7, 8]] * 3
