"""A pasted Trainer command, and the flags that came with it."""

import shlex

import pytest
import torch

from evenstep.cli.flags import read_config
from evenstep.cli.task_classes import DEFAULT_TASK
from evenstep.cli.trainer_flags import SPELLINGS
from evenstep.engine.model.building import freeze
from evenstep.lib.errors import UserError
from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, needs
from tests.support.launch import train
from tests.support.plain import losses_and_norms, plain_loop

GLUE = """--model_name_or_path bert-base-cased --train_file a.csv --validation_file b.csv --do_train --do_eval
--max_seq_length 128 --per_device_train_batch_size 16 --gradient_accumulation_steps 2 --learning_rate 2e-5
--warmup_ratio 0.1 --optim adafactor --save_strategy epoch --eval_strategy epoch --overwrite_output_dir --fp16
--logging_steps 0.25 --weight_decy 0.1"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model_name_or_path m --max_seq_length=9", "--model m --max_length 9"),
        ("--train_file a --validation_file b --do_train --do_eval True", "--train_data a --eval_data b"),
        ("--dataset_name a/b --dataset_config_name c", "--train_data a/b --eval_data a/b --dataset_config c"),
        ("--dataset_name a/b --validation_file c", "--train_data a/b --eval_data c"),
        ("--bf16 --fp16 False --optim adamw_torch", "--mixed_precision bf16"),
        ("--fp16 true", "--mixed_precision fp16"),
    ],
)
def test_a_spelling_gives_the_config_of_ours(theirs, ours):
    assert read_config("train", theirs.split()).flat() == read_config("train", ours.split()).flat()


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("train", "--bf16 --fp16", "--bf16 and --fp16 both set --mixed_precision"),
        ("train", "--model a --model_name_or_path b", "both set --model"),
        ("train", "--do_eval", "eval.py"),
        ("eval", f"--task {DEFAULT_TASK} --model a --do_train", "train.py"),
    ],
)
def test_a_spelling_that_would_mean_something_else_is_refused(script, flags, words):
    with pytest.raises(UserError, match=words):
        read_config(script, flags.split())


@pytest.mark.parametrize("in_file", [False, True])
def test_one_message_answers_all_flags_and_its_command_is_taken(monkeypatch, tmp_path, in_file):
    monkeypatch.setenv("WORLD_SIZE", "4")
    (tmp_path / "job.yaml").write_text("seed: 7\npush_to_hub: true" if in_file else "seed: 7")
    with pytest.raises(UserError) as raised:
        read_config("train", [*GLUE.split(), "--config", tmp_path / "job.yaml"])
    _, *faults_named, _, command = str(raised.value).splitlines()
    assert len(faults_named) == 8 + in_file and ("--config" in command) != in_file
    words = shlex.split(command)
    config = read_config("train", words[words.index("--model") - 2 * in_file :])
    assert (config.batch_size, config.warmup_steps, config.weight_decay) == (128, 0.1, 0.1)
    assert (config.seed, config.max_length, config.mixed_precision) == (7, 128, "fp16")


def test_help_has_none_of_the_spellings(capsys):
    with pytest.raises(SystemExit):
        read_config("train", ["-h"])
    words = set(capsys.readouterr().out.split())
    assert {name for name in SPELLINGS if f"--{name}" in words} == {"optim"}


@pytest.mark.parametrize(
    ("flag", "fix"), [("train_split", "train"), ("sheet", "train"), ("eval_split", "eval")]
)
def test_a_reading_flag_without_data_is_an_error(tmp_path, flag, fix):
    train(tmp_path, "--task", needs("text-classification"), f"--{flag}", "a").refused(flag, f"--{fix}_data")


def test_a_data_set_with_one_split_is_not_scored_on_its_training_rows_in_silence(tiny, tmp_path):
    flags = [*tiny.job("classifier")[:4], "--dataset_name", tiny.data("text-classification", 11)]
    run = train(tmp_path, *flags, "--max_steps", 1).ok()
    assert (
        "Warning: 11 of 11 evaluation rows are trained on" in run.output
        and run.metrics["seen_in_training"] == 11
    )


def test_the_adam_flags_and_freeze_match_a_plain_loop(tiny, tmp_path):
    def adam(model):
        model.transformer.h[0].requires_grad_(False)
        return torch.optim.AdamW(model.parameters(), 0.01, betas=(0.5, 0.7), eps=0.01, weight_decay=0)

    flags = [
        *tiny.job("language-model"),
        *EXACT,
        "--batch_size",
        5,
        "--max_steps",
        5,
        "--optim",
        "adamw_torch",
    ]
    flags += ["--learning_rate", 0.01, "--adam_beta1", 0.5, "--adam_beta2", 0.7, "--adam_epsilon", 0.01]
    run = train(tmp_path, *flags, "--freeze", "transformer.h.0").ok()
    assert losses_and_norms(run) == pytest.approx(plain_loop(tiny, "causal-lm", 11, 5, adam)[0], rel=1e-4)


def test_a_prefix_to_freeze_ends_with_its_number_and_must_match():
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(12)))
    freeze(model, ["1", "2.b"])
    assert [name for name, w in model.named_parameters() if not w.requires_grad] == [
        "1.weight",
        "1.bias",
        "2.bias",
    ]
    with pytest.raises(UserError, match="--freeze encoder .* `0.weight`"):
        freeze(model, ["encoder"])


def test_the_best_model_is_chosen_among_the_epochs_also_across_a_resume(tiny, tmp_path):
    flags = [*tiny.job("classifier"), *EXACT, "--batch_size", 5, "--load_best_model_at_end"]
    run = train(tmp_path / "whole", *flags).ok()
    losses = {line["step"]: line["eval_loss"] for line in run.log if "eval_loss" in line}
    assert list(losses) == [3, 6, 9] and run.metrics["loss"] == pytest.approx(min(losses.values()))
    assert train(tmp_path / "parts", *flags, hooks=[faults.signal_in_step(3)]).status == 143
    resumed = train(tmp_path / "parts", "--resume")
    assert_identical_weights(resumed, run)
    assert [line["step"] for line in resumed.log if "eval_loss" in line] == [3, 6, 9]
