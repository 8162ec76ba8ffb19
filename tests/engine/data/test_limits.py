"""The first limit on a micro-batch, against the peaks of models of real sizes, counted on fake tensors."""

from contextlib import nullcontext
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as t
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from evenstep.config import Config
from evenstep.engine.batching.limits import MAX_TOKENS, Usage, token_bytes, tokens_that_fit
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.model.module import TaskModule
from evenstep.lib.layers import set_dropout
from tests.support import large_llamas
from tests.support.memory import Meter

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2}
MODELS = {
    "MiniLM": lambda: t.BertForSequenceClassification(t.BertConfig(**MINILM)),
    "GPT-2": lambda: t.GPT2LMHeadModel(t.GPT2Config(n_layer=3)),
    "T5": lambda: t.T5ForConditionalGeneration(t.T5Config(num_layers=2, decoder_start_token_id=0)),
    "Llama": lambda: t.LlamaForCausalLM(
        t.LlamaConfig(**LLAMA | {"num_hidden_layers": 6}, num_key_value_heads=8)
    ),
    "Llama with LoRA": lambda: peft.get_peft_model(
        t.LlamaForCausalLM(t.LlamaConfig(**LLAMA)), peft.LoraConfig(target_modules="all-linear")
    ),
    "ResNet-50": lambda: t.ResNetForImageClassification(t.ResNetConfig()),
    "ViT": lambda: t.ViTForImageClassification(t.ViTConfig(num_hidden_layers=2)),
}


def on_meta(build):
    with torch.device("meta"):
        return build()


WAYS = {
    "float32": {},
    "bf16 with flash": {"in_16_bits": True, "pairs": 0},
    "that and checkpointing": {"in_16_bits": True, "pairs": 0, "recomputes": True},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_the_guess_is_above_the_peak_and_not_far(name, way):
    model, is_for_images = on_meta(MODELS[name]).train(), name in ("ResNet-50", "ViT")
    how = Usage(True, pairs=1)._replace(**WAYS[way])
    if not how.pairs:
        set_dropout(model, 0)
    if how.recomputes:
        on_gpus(16).recompute_activations(model)
    with FakeTensorMode(), nullcontext() if how.in_16_bits else sdpa_kernel(SDPBackend.MATH):
        for part in model.modules():
            for tensors in (part._parameters, part._buffers):
                for key, old in [(key, old) for key, old in tensors.items() if old is not None]:
                    tensors[key] = torch.empty(old.shape, dtype=old.dtype, requires_grad=old.requires_grad)
        for length in (49,) if is_for_images else (32, 512)[how.in_16_bits :]:
            rows = MAX_TOKENS // length
            ids = torch.zeros(rows, length, dtype=torch.long)
            inputs = {"pixel_values": torch.empty(rows, 3, 224, 224)} if is_for_images else {"input_ids": ids}
            labels = ids[:, 0] if is_for_images or name == "MiniLM" else ids
            inputs |= {"use_cache": False} if name in ("T5", "GPT-2") or "Llama" in name else {}
            if name == "Llama":  # without its head, which would hide the layers
                inputs, labels = inputs | {"logits_to_keep": 1}, ids[:, :1]
            holds_scores = how.pairs or name == "T5"
            for training in (True,) if how.in_16_bits else (True, False):
                with Meter() as meter, torch.set_grad_enabled(training):
                    with torch.autocast("cpu", enabled=how.in_16_bits):
                        loss = model(**inputs, labels=labels).loss
                    loss.backward() if training else None
                usage = how._replace(
                    training=training, pairs=length * holds_scores, chunks_logits=name == "Llama"
                )
                guess = rows * length * token_bytes(model, usage)
                assert meter.peak < guess < (4 if training else 16) * meter.peak, (length, training)


def on_gpus(gigabytes, count=1, precision="no", sharded=False):
    backend = Backend(SimpleNamespace(device=torch.device("cpu"), num_processes=count), precision)
    backend.memory = lambda: gigabytes * 1e9
    backend.sharded = backend.lockstep = backend.reshards = sharded
    return backend


def module_of(model):
    return TaskModule(SimpleNamespace(generates=False, max_length=None), model, None)


def test_a_gpus_limit_follows_its_memory_and_the_models_size():
    small, large = (on_meta(lambda n=n: t.GPT2LMHeadModel(t.GPT2Config(n_layer=n))) for n in (12, 48))
    limits = [
        tokens_that_fit(module_of(model), Config(), on_gpus(memory), Usage(True))
        for memory in (4, 16, 80)
        for model in (large, small)
    ]
    assert limits[0] == 1 and limits[:4] == sorted(set(limits[:4])) and 4096 < limits[3] < MAX_TOKENS
    assert limits[-1] == MAX_TOKENS


@pytest.mark.parametrize(("free", "expected"), [(10e9, True), (2e9, False)])
def test_a_gpu_has_memory_to_spare_while_a_third_was_never_needed(monkeypatch, free, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 16e9))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 16e9 - free)
    gpu = Backend(SimpleNamespace(device=torch.device("cuda"), num_processes=1), "no")
    assert gpu.has_memory_to_spare() is expected


@pytest.mark.parametrize("name", large_llamas.JOBS)
def test_a_large_models_step_takes_at_most_one_micro_batch_more_than_memory_requires(name):
    model, limits = large_llamas.llama(name), []
    for recomputes in (False, True):
        limit, planned, needed = large_llamas.plan(name, model, recomputes)
        assert all(least <= count <= least + 1 for count, least in zip(planned, needed))
        limits.append(limit)
    assert 500 < limits[0] <= limits[1] and limits[1] >= min(MAX_TOKENS, 3 * limits[0])
    assert "LoRA" in name or set(planned) == {1}
