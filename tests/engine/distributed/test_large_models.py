"""What FSDP holds, sends and loads, on a model that is deep enough to tell a layer from the whole."""

import re
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from evenstep.engine.distributed.rounding import rounding_again_in_backward
from tests.support import faults
from tests.support.jobs import EXACT, TEMPLATE, assert_same_run, make_tokenizer, needs
from tests.support.launch import evaluate, train

FSDP = faults.fsdp_on_cpu()
LAYERS, WIDTH, INNER = 12, 24, 40
MATRICES = {(WIDTH, WIDTH), (WIDTH, INNER), (INNER, WIDTH)}
LAYER = 4 * WIDTH**2 + 3 * WIDTH * INNER


@pytest.fixture(scope="module")
def deep(tiny, tmp_path_factory):
    """A Llama with tied embeddings, stored in bf16. A row at a time, since bf16 rounds each gradient."""
    folder = tmp_path_factory.mktemp("deep")
    shape = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(
        vocab_size=32, num_attention_heads=2, eos_token_id=1, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    make_tokenizer(pad_token="</s>", chat_template=TEMPLATE).save_pretrained(folder)
    flags = [*tiny.job("language-model", 4, 2), "--model", folder, *EXACT, "--mixed_precision", "bf16"]
    return [*flags, "--max_steps", 2, "--batch_size", 2, "--max_micro_batch_size", 1]


class WholeMatrices(TorchDispatchMode):
    """The most values that whole matrices in 16 bits, or gathered ones of any type, hold at a time."""

    def __init__(self, model):
        super().__init__()
        self.copies, self.peak, self.sent = weakref.WeakSet(), 0, 0
        self.parts = [part for part in model.modules() if isinstance(part, torch.nn.Linear)]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation is torch.ops.aten._to_copy.default and result.dtype == torch.bfloat16:
            self.copies.update([result.untyped_storage()] * (tuple(result.shape) in MATRICES))
        if "allgather" in operation.__name__:
            self.sent += args[0].nbytes
        if operation is torch.ops.aten.mm.default:
            gathered = sum(p.weight.numel() for p in self.parts if type(p.weight) is torch.nn.Parameter)
            self.peak = max(self.peak, gathered, sum(copy.nbytes() // 2 for copy in self.copies))
        return result


def watch_the_weights():
    script = faults.train_py()
    plain_accumulate, plain_place = script.accumulate, script.engine.distributed.fsdp.Fsdp.place

    def accumulate(model, *rest):
        with WholeMatrices(model) as seen:
            losses = plain_accumulate(model, *rest)
        print(f"held {seen.peak / LAYER:.2f} layers, and gathered {seen.sent / LAYER / LAYERS:.2f} bytes")
        return losses

    def place(backend, module):
        print(f"rank {dist.get_rank()} loaded", *{weight.dtype for weight in module.parameters()})
        plain_place(backend, module)

    script.accumulate, script.engine.distributed.fsdp.Fsdp.place = accumulate, place


@pytest.fixture(scope="module")
def under_ddp(deep, tmp_path_factory):
    return train(tmp_path_factory.mktemp("ddp"), *deep, processes=2).ok()


@pytest.mark.parametrize("efficient", [True, False])
def test_bf16_holds_about_a_layer_and_a_tied_model_matches_ddp(deep, under_ddp, tmp_path, efficient):
    run = train(tmp_path, *deep, processes=2, hooks=[faults.fsdp_on_cpu(efficient), watch_the_weights])
    assert_same_run(run, under_ddp)
    steps = re.findall(r"held (\S+) layers, and gathered (\S+) bytes", run.output)
    assert len(steps) == 4 and all(1 <= float(held) < 1.5 and 4 <= float(sent) < 4.5 for held, sent in steps)
    # In the files' type, a weight is only mapped.
    assert f"rank 1 loaded torch.{'bfloat16' if efficient else 'float32'}\n" in run.output
    assert "rank 0 loaded torch.float32\n" in run.output


def test_frozen_layers_match_ddp_too(deep, tmp_path):
    flags = [*deep, "--freeze", "model.layers", "--max_steps", 1]
    run = train(tmp_path / "fsdp", *flags, processes=2, hooks=[FSDP, watch_the_weights])
    assert_same_run(run, train(tmp_path / "ddp", *flags, processes=2).ok())
    assert all(float(held) < 1.5 for held in re.findall(r"held (\S+) layers", run.output))


def test_a_saved_tensor_that_is_changed_in_place_is_still_an_error():
    with rounding_again_in_backward():
        result = torch.ones(3, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="in-place"):
        result.add_(1).sum().backward()


def test_decoding_that_cannot_fit_is_refused_before_the_first_step(deep, tiny, tmp_path):
    chat = [*deep, "--task", needs("chat"), "--max_new_tokens", 2]
    chat += ["--train_data", tiny.data("chat", 4), "--eval_data", tiny.data("chat", 2)]
    # Room for half of the weights and their optimizer's state, but not for the whole model beside them.
    small = [FSDP, faults.replace("evenstep.engine.distributed.backend.USUAL_MEMORY", 12 * LAYER * LAYERS)]
    train(tmp_path / "run", *chat, processes=2, hooks=small).refused("whole model", "--max_new_tokens 0")
    assert not (tmp_path / "run/log.jsonl").exists()
    train(tmp_path / "run", *chat, "--max_new_tokens", 0, processes=2, hooks=small).ok()


def fail_to_decode():
    def generate(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory (planted)")

    transformers.GenerationMixin.generate = generate


@pytest.mark.parametrize(
    ("flags", "options"),
    [([], {"processes": 2, "hooks": [FSDP]}), (["--lora", "--merge_lora"], {"hooks": []})],
)
def test_a_run_that_fails_to_decode_has_its_model(tiny, tmp_path, flags, options):
    flags = [*tiny.job(needs("chat"), 4, 2), *EXACT, "--max_steps", 1, *flags]
    failed = train(tmp_path, *flags, **options | {"hooks": [*options["hooks"], fail_to_decode]})
    assert (
        failed.status == 1
        and "--max_new_tokens 0" in failed.output
        and not (tmp_path / "metrics.json").exists()
    )
    written, rows = failed.weights, tiny.data("chat", 2, 1)
    scored = evaluate(tmp_path / "scores", "--model", tmp_path / "model", "--eval_data", rows).ok()

    resumed = train(tmp_path, "--resume").ok()
    torch.testing.assert_close(resumed.weights, written, atol=0, rtol=0)
    assert resumed.metrics == pytest.approx(scored.metrics, rel=1e-4) and not list(tmp_path.glob("kept-*"))
    assert "perplexity" in (tmp_path / "model/README.md").read_text()


def print_what_is_read_again():
    from evenstep.lib import storage

    plain = storage.checksum
    storage.checksum = lambda path: print("summed", path.name) or plain(path)


def test_a_checkpoints_tensors_are_summed_as_they_are_written(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *EXACT, "--resume", "--max_steps"]
    run = train(tmp_path, *flags, 1, processes=2, hooks=[FSDP, print_what_is_read_again]).ok()
    assert "summed run.json" in run.output and not re.search(r"summed \S+distcp", run.output)
    resumed = train(tmp_path, *flags, 2, hooks=[print_what_is_read_again]).ok()
    assert resumed.output.count(".distcp") == 2 and "Resuming from" in resumed.output
