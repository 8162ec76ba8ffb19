"""Accelerate's FSDP2 path, on gloo."""

import pytest

from tests.support import faults
from tests.support.jobs import EXACT, assert_same_predictions, assert_same_run, assert_same_steps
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
