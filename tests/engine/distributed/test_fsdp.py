"""Accelerate's FSDP2 path, on gloo."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.support import faults
from tests.support.jobs import (
    EXACT,
    WORDS,
    assert_same_predictions,
    assert_same_run,
    assert_same_steps,
    needs,
    write_rows,
)
from tests.support.launch import evaluate, train

FSDP = faults.fsdp_on_cpu()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("text-classification", "BertLayer"),
        ("causal-lm", "GPT2Block"),
        ("language-model", "GPT2Block"),
        ("seq2seq", "T5Block"),
        ("lora", "LlamaDecoderLayer"),
        ("translation-example", "TransformerDecoderLayer"),
    ],
)
def test_two_shards_match_one_process(tiny, tmp_path, name, layer):
    flags = [
        *tiny.job(name),
        *EXACT,
        "--batch_size",
        5,
        "--max_steps",
        4,
        "--eval_steps",
        1,
        "--max_micro_batch_size",
        2,
    ]
    sharded = train(tmp_path / "sharded", *flags, processes=2, hooks=[FSDP, faults.print_shards()])
    assert_same_run(sharded, train(tmp_path / "alone", *flags).ok())
    assert sharded.output.count("holds 0.5 in") == 2 and sharded.output.count(f"FSDP{layer}") >= 2 * 2
    if name == "seq2seq":
        assert_same_predictions(
            evaluate(tmp_path / "out", "--model", sharded.folder, processes=3, hooks=[FSDP]).ok(), sharded
        )


def test_a_checkpoint_moves_between_2_shards_1_process_and_3_shards(tiny, tmp_path):
    flags = [
        *tiny.job("language-model", 19),
        "--dropout",
        0,
        "--learning_rate",
        0.01,
        "--logging_steps",
        1,
        "--resume",
    ]
    for step, processes in ((2, 2), (4, 1), (5, 2), (7, 3)):
        hooks = [faults.signal_in_step(step), *[FSDP] * (processes > 1)]
        stopped = train(tmp_path / "run", *flags, processes=processes, hooks=hooks)
        assert stopped.status == 143, stopped.output
    assert_same_steps(train(tmp_path / "run", *flags).ok(), train(tmp_path / "whole", *flags).ok())


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--balance", "speed"], {}, "--balance speed"),
        ([], {"FSDP_AUTO_WRAP_POLICY": "NO_WRAP"}, "layer by layer"),
    ],
)
def test_what_fsdp_cannot_do_is_refused(tiny, tmp_path, flags, env, words):
    train(tmp_path, *tiny.job("language-model"), *flags, processes=2, hooks=[FSDP], env=env).refused(
        "FSDP", words
    )


@pytest.mark.parametrize("name", ["regression", "resnet", "adapters"])
def test_bf16_computes_what_it_does_under_ddp(tiny, tmp_path, name):
    if name == "regression":  # labels that bf16 can't hold
        rows = [{"text": f"{word} sun", "label": 1 + n / 1000} for n, word in enumerate(WORDS)]
        path = write_rows(tmp_path / "rows.jsonl", rows)
        flags = [*tiny.job("text-classification"), "--train_data", path, "--eval_data", path]
    elif name == "resnet":  # copies of one image, so that BatchNorm sees the same however a batch is cut
        pixels = np.random.RandomState(0).randint(256, size=(64, 64, 3), dtype=np.uint8)
        for n in range(8):
            (tmp_path / "images" / "ab"[n < 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "images" / "ab"[n < 3] / f"{n}.png")
        flags = ["--task", needs("image-classification"), "--model", tiny.model("resnet"), "--image_size", 64]
        flags += ["--train_data", tmp_path / "images", "--eval_data", tmp_path / "images"]
        flags += ["--virtual_devices", 4]
    else:
        flags = tiny.job(name, rows=16)
    # A row at a time, since bf16 rounds each micro-batch's gradient.
    flags += [
        *EXACT,
        "--max_steps",
        2,
        "--batch_size",
        4,
        "--mixed_precision",
        "bf16",
        "--max_micro_batch_size",
        1,
    ]
    sharded = train(tmp_path / "fsdp", *flags, processes=2, hooks=[FSDP])
    assert_same_run(sharded, train(tmp_path / "ddp", *flags, processes=2).ok())
    assert "FSDP2, bf16" in sharded.output and all(line["grad_norm"] > 0 for line in sharded.steps)


def test_the_saved_model_is_gathered_one_weight_at_a_time(tiny, tmp_path):
    hooks = [FSDP, faults.print_gathered_weights()]
    run = train(tmp_path, *tiny.job("language-model"), "--max_steps", 1, processes=2, hooks=hooks).ok()
    counts = re.findall(r"holding (\d+) gathered", run.output)
    assert len(counts) >= 2 * len(run.weights) and max(map(int, counts)) == 1
