"""The first limit on a micro-batch, against the peaks of models of real sizes, counted on fake tensors."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as t
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from evenstep.engine.batching.limits import MAX_TOKENS, token_bytes, tokens_that_fit
from evenstep.engine.distributed.backend import Backend
from tests.support.memory import Meter

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2}
MODELS = {
    "MiniLM": lambda: t.BertForSequenceClassification(t.BertConfig(**MINILM)),
    "GPT-2": lambda: t.GPT2LMHeadModel(t.GPT2Config(n_layer=3)),
    "T5": lambda: t.T5ForConditionalGeneration(t.T5Config(num_layers=2, decoder_start_token_id=0)),
    "Llama with LoRA": lambda: peft.get_peft_model(
        t.LlamaForCausalLM(t.LlamaConfig(**LLAMA)), peft.LoraConfig(target_modules="all-linear")
    ),
    "ResNet-50": lambda: t.ResNetForImageClassification(t.ResNetConfig()),
    "ViT": lambda: t.ViTForImageClassification(t.ViTConfig(num_hidden_layers=2)),
}


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize("name", MODELS)
def test_the_guess_is_above_the_peak_and_not_far(name):
    model, is_for_images = on_meta(MODELS[name]).train(), name in ("ResNet-50", "ViT")
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH):  # as on XLA, with a score for each pair of tokens
        for part in model.modules():
            for tensors in (part._parameters, part._buffers):
                for key, old in [(key, old) for key, old in tensors.items() if old is not None]:
                    tensors[key] = torch.empty(old.shape, dtype=old.dtype, requires_grad=old.requires_grad)
        for length in (49,) if is_for_images else (32, 512):
            rows = MAX_TOKENS // length
            ids = torch.zeros(rows, length, dtype=torch.long)
            inputs = {"pixel_values": torch.empty(rows, 3, 224, 224)} if is_for_images else {"input_ids": ids}
            labels = ids[:, 0] if is_for_images or name == "MiniLM" else ids
            for training in (True, False):
                with Meter() as meter, torch.set_grad_enabled(training):
                    loss = model(**inputs, labels=labels).loss
                    loss.backward() if training else None
                guess = rows * length * token_bytes(model, length, training)
                assert meter.peak < guess < (4 if training else 16) * meter.peak, (length, training)


@pytest.fixture
def gpu(monkeypatch):
    def with_gigabytes(memory):
        properties = SimpleNamespace(total_memory=memory * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        return Backend(SimpleNamespace(device=torch.device("cuda"), num_processes=1), "no")

    return with_gigabytes


def test_a_gpus_limit_follows_its_memory_and_the_models_size(gpu):
    small, large = (on_meta(lambda n=n: t.GPT2LMHeadModel(t.GPT2Config(n_layer=n))) for n in (12, 48))
    limits = [
        tokens_that_fit(model, 1024, gpu(memory), True) for memory in (4, 16) for model in (large, small)
    ]
    assert limits[0] == 1 and limits == sorted(set(limits)) and 4096 < limits[-1] < MAX_TOKENS
    assert tokens_that_fit(small, 1024, gpu(80), True) == MAX_TOKENS


@pytest.mark.parametrize(("free", "expected"), [(10e9, True), (2e9, False)])
def test_a_gpu_has_memory_to_spare_while_a_third_was_never_needed(gpu, monkeypatch, free, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 16e9))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 16e9 - free)
    assert gpu(16).has_memory_to_spare() is expected
