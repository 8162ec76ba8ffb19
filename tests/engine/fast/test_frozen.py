"""LoRA under mixed precision, with its frozen matrices in 16 bits."""

import pytest
import torch
import transformers
from accelerate import Accelerator

from evenstep.cli.flags import read_config
from evenstep.engine.batching.limits import bytes_of
from evenstep.engine.data.splits import load_splits
from evenstep.engine.distributed.launching import Launch
from evenstep.engine.model.building import build_module, make_task
from tests.support import faults
from tests.support.jobs import EXACT, assert_same_run, make_tokenizer
from tests.support.launch import Group, evaluate, train
from tests.support.memory import Meter

IN_FLOAT32 = faults.replace("evenstep.bases.pretrained.Pretrained.frozen_type", torch.float32)


def llama(width, layers):
    """Llama-3.2-3B has width 3,072 and 28 layers."""
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": width * 167 // 4}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads))


def print_bytes(flags):
    """Held for the weights and the optimizer; then the peak beside them, in a pass over 2 and 130 tokens."""
    config = read_config("train", map(str, flags))
    with Launch(config) as launch:
        task, backend = make_task(config), launch.backend_for(Accelerator(True, mixed_precision="bf16"))
        module = build_module(task, task.config, backend, *load_splits(task, task.config))
        print(bytes_of(module.parameters(), 2 + 4 + 8))
        for length in (2, 130):
            batch = module.fast_paths.complete(task.collate([{"input_ids": [5] * length}], None))
            with Meter() as meter:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = module(batch, 1)[""].sum()
                loss.backward()
            print(meter.peak)


def test_a_model_of_3b_weights_fits_16_gb(tiny, tmp_path):
    """Measured at a sixteenth of the width and a quarter of the depth, with a rank of 1 for 16."""
    small = llama(192, 7)
    for part in (small, make_tokenizer()):
        part.save_pretrained(tmp_path)
    with torch.device("meta"):
        weights = llama(3072, 28).num_parameters()
    flags = [*tiny.job("adapters"), "--model", tmp_path, "--lora_r", 1]

    def needed(*hooks):
        held, short, long = map(int, Group(print_bytes, flags, hooks=hooks).wait().ok().output.split()[-3:])
        by_weight, by_token = (held + short) / small.num_parameters(), (long - short) / 128 * 16 * 4
        return by_weight, by_weight * weights + by_token * 512

    (by_weight, total), (in_float32, total_in_float32) = needed(), needed(IN_FLOAT32)
    print(f"{total / 1e9:.1f} GB, against {total_in_float32 / 1e9:.1f} with float32 matrices")
    assert weights > 3.2e9 and by_weight < 2.3 and in_float32 > 5
    assert total < 0.9 * 16e9 < total_in_float32


def test_a_bf16_checkpoint_trains_as_with_float32_copies_and_keeps_its_fast_paths(tiny, tmp_path):
    first = train(tmp_path / "first", *tiny.job("adapters"), *EXACT, "--max_steps", 2).ok()
    flags = [*tiny.job("adapters"), *EXACT, "--model", first.folder, "--max_steps", 3]
    flags += ["--mixed_precision", "bf16", "--merge_lora"]
    run = train(tmp_path / "narrow", *flags)
    assert_same_run(run, train(tmp_path / "wide", *flags, hooks=[IN_FLOAT32]).ok())
    assert "packed without padding" in run.output
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}


@pytest.mark.parametrize(("name", "precision"), [("text-classification", "fp16"), ("seq2seq", "bf16")])
def test_a_float32_checkpoint_is_scored_again_as_it_was_trained(tiny, tmp_path, name, precision):
    mixed = ["--mixed_precision", precision]
    run = train(tmp_path / "run", *tiny.job(name), *EXACT, "--lora", "--max_steps", 6, *mixed).ok()
    assert evaluate(tmp_path / "mixed", "--model", run.folder, *mixed).ok().metrics == run.metrics
    full = evaluate(tmp_path / "full", "--model", run.folder).ok()
    assert full.metrics["loss"] == pytest.approx(run.metrics["loss"], rel=0.02)
