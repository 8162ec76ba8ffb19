"""One GPU against the CPU, and against itself."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support.jobs import (
    DROPPING,
    EXACT,
    JOBS,
    assert_same_predictions,
    assert_same_run,
    assert_same_steps,
    make_tokenizer,
    needs,
    write_rows,
)
from tests.support.memory import Meter
from tests.support.tiny_models import tiny_model

SHORT = (*EXACT, "--batch_size", 5, "--max_steps", 4)


@pytest.mark.parametrize("name", [*JOBS, "dpo", "distillation"])
def test_every_task_matches_the_cpu(tiny, run, name):
    """Every task and example, trained and evaluated, against the CPU."""
    trained = run("gpu", *tiny.job(name), *SHORT)
    assert_same_run(trained, run("cpu", *tiny.job(name), *SHORT, on="cpu"))
    assert_same_predictions(run("again", "--model", trained.folder, script="eval"), trained)


@pytest.mark.parametrize("name", ["classifier", "language-model", "adapters", "translation-example"])
def test_dropout_matches_the_cpu_in_a_fused_kernel(tiny, run, device, name):
    """With dropout on, against the CPU."""
    flags = [*tiny.job(name), *SHORT, *DROPPING]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trained = run("gpu", *flags)
    assert_same_run(trained, run("cpu", *flags, on="cpu"))
    assert "keyed by example" in trained.output
    assert device == "cpu" or any("efficient_attention_backward" in event.name for event in profile.events())


@pytest.mark.parametrize("name", ["classifier", "language-model", "adapters"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_float32(tiny, run, name, precision):
    """bf16 and fp16, also with LoRA, against float32."""
    # Every step has all rows, so the first one that fp16 doesn't skip has the gradient of step 1.
    flags = [*tiny.job(name), *EXACT, "--batch_size", 11, "--max_steps", 8]
    mixed, full = run("mixed", *flags, "--mixed_precision", precision), run("full", *flags).steps[0]
    first = next(line for line in mixed.steps if not line.get("skipped"))
    assert first["loss"] != pytest.approx(full["loss"], rel=1e-6)
    assert (first["loss"], first["grad_norm"]) == pytest.approx((full["loss"], full["grad_norm"]), rel=0.05)
    assert {weight.dtype for weight in mixed.weights.values()} == {torch.float32}


def test_qlora_matches_the_cpu(tiny, run):
    """QLoRA against the CPU, and in fp16."""
    pytest.importorskip("bitsandbytes")
    flags = [*tiny.job("adapters"), *SHORT, "--load_in_4bit"]
    assert_same_run(full := run("gpu", *flags), run("cpu", *flags, on="cpu"))
    mixed = run("mixed", *flags, "--mixed_precision", "fp16", "--max_steps", 8)
    assert mixed.steps[0]["loss"] == pytest.approx(full.steps[0]["loss"], rel=0.05)


@pytest.mark.parametrize(
    "name",
    ["token-classification", "text-classification", "causal-lm", "lora"],
    ids=["packing", "first tokens", "chunked head", "frozen chunked head"],
)
def test_a_fast_path_matches_the_plain_one(tiny, run, name):
    """Each fast path against the plain one."""
    flags = [*tiny.job(name), *SHORT]
    fast, plain = run("fast", *flags), run("plain", *flags, "--fast_paths", "false")
    assert_same_run(fast, plain)
    assert "packed without padding" in fast.output and "grouped by length" in plain.output


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_varlen_attention_matches_the_mask(run, device, tmp_path, record_property, kind):
    """Packed rows in bf16, with varlen attention where the GPU has it, against padded rows."""
    heads = {"num_key_value_heads": 2} if kind == "llama" else {}
    for part in (tiny_model("causal-lm", kind, **heads), make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"text": "sun rain hill " * (1 + n * n % 37)} for n in range(16)]
    )
    flags = ["--task", needs("causal-lm"), "--model", tmp_path / "model", "--train_data", rows, *EXACT]
    flags += ["--max_steps", 1, "--mixed_precision", "bf16"]
    fast, plain = run("fast", *flags), run("plain", *flags, "--fast_paths", "false")
    for key in ("loss", "grad_norm"):
        assert fast.steps[0][key] == pytest.approx(plain.steps[0][key], rel=0.02)
    has_kernel = (
        device == "cuda" and torch.cuda.get_device_capability() >= (8, 0) and torch.__version__ >= "2.11"
    )
    assert not has_kernel or "packing, varlen attention" in fast.output
    record_property("figure", f"{kind} {'with' if 'packing, varlen' in fast.output else 'without'} it")


def test_attention_takes_neither_cudnn_nor_the_quadratic_kernel(run, tmp_path):
    """Attention's kernel, for grouped keys with no mask, in float32 and in bf16."""
    for part in (tiny_model("causal-lm", "llama", num_key_value_heads=2), make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    flags = [
        "--task",
        needs("causal-lm"),
        "--model",
        tmp_path / "model",
        "--block_size",
        128,
        "--max_steps",
        1,
    ]
    for precision in ("no", "bf16"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(precision, *flags, "--mixed_precision", precision)
        kernels = {event.name for event in profile.events() if "::_scaled_dot_product" in event.name}
        assert kernels and not any("cudnn" in name or "math" in name for name in kernels), kernels


def test_recomputed_layers_draw_the_same_dropout(tiny, run):
    """Gradient checkpointing with dropout, against none."""
    flags = [*tiny.job("language-model"), *SHORT, "--dropout", 0.3]
    assert_same_run(run("recomputed", *flags, "--gradient_checkpointing"), run("kept", *flags))


@contextmanager
def limited(device, capacity=None):
    """Yields something whose `peak` is, afterwards, the most bytes that were held."""
    if device == "cpu":
        with Meter(capacity or float("inf")) as meter:
            yield meter
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    meter, total = SimpleNamespace(), torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((capacity or total) / total)
    try:
        yield meter
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    meter.peak = torch.cuda.max_memory_allocated()


def test_a_run_survives_with_half_the_memory_that_it_took(tiny, run, device, tmp_path):
    """Running out of memory, under a limit of half the peak."""
    width, rows = (256, 256) if device == "cuda" else (32, 32)
    config = transformers.GPT2Config(vocab_size=32, n_embd=width, n_layer=2, n_head=2, eos_token_id=1)
    for part in (transformers.GPT2LMHeadModel(config), make_tokenizer()):
        part.save_pretrained(tmp_path / "wide")
    texts = [{"text": "sun rain hill " * (15 + n % 5)} for n in range(rows)]
    flags = [*tiny.job("language-model"), *EXACT, "--model", tmp_path / "wide", "--max_steps", 3]
    flags += ["--train_data", write_rows(tmp_path / "rows.jsonl", texts), "--batch_size", rows]
    with limited(device) as meter:
        free = run("free", *flags)
    with limited(device, meter.peak // 2):
        tight = run("tight", *flags)
    assert_same_run(tight, free)
    assert "ran out of memory" in tight.output and "ran out of memory" not in free.output


def test_a_run_resumes_on_the_cpu_and_back(tiny, run, device):
    """A resume from the GPU on the CPU, and back."""
    flags = [*tiny.job("language-model"), *EXACT, "--optim", "adamw", "--learning_rate", 0.001]
    flags += ["--lr_scheduler_type", "constant", "--resume"]
    run("moved", *flags, "--max_steps", 2)
    assert "step-2" in run("moved", *flags, "--max_steps", 4, on="cpu").output
    moved, whole = run("moved", *flags, "--max_steps", 6), run("whole", *flags, "--max_steps", 6)
    assert "step-4" in moved.output
    assert_same_steps(moved, whole)
