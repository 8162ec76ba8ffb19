import subprocess
import sys

import pytest

from evenstep.errors import UserError
from evenstep.flags import read_config
from tests.support.launch import ROOT, evaluate, train


def test_flags_win_over_the_file_wherever_they_stand(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "learning_rate: 1e-3\nbatch_size: 4\ntext_column: 0\nmixed_precision: no\nmetrics: mae"
    )
    config = read_config("train", ["--batch_size", "2", "--config", str(tmp_path / "job.yaml"), "--lora"])
    assert (config.learning_rate, config.batch_size, config.lora) == (1e-3, 2, True)
    assert (config.text_column, config.mixed_precision, config.metrics) == ("0", "no", ["mae"])


@pytest.mark.parametrize("text", ["null", "007", "no", "translate to German: ", "[a]", "1e3", "{x}"])
def test_text_arrives_as_typed(text):
    config = read_config("train", ["--text_column", text, f"--prefix={text}"])
    assert config.text_column == config.prefix == text


@pytest.mark.parametrize("words", [["f1", "mae"], ["f1,mae"], ["[f1, mae]"]])
def test_lists_take_spaces_or_commas(words):
    assert read_config("train", ["--metrics", *words]).metrics == ["f1", "mae"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--per_device_train_batch_size 8", "--batch_size"),
        ("--gradient_accumulation_steps=2", "--max_micro_batch_size"),
        ("--learning_rte 1", "Did you mean --learning_rate"),
        ("--batch_size 0", "--batch_size must be at least 1"),
        ("--batch_size many", "batch_size"),
        ("--batch_size null", "batch_size"),
        ("--learning_rate nan", "learning_rate"),
        ("--dropout 1.5", "below 1"),
        ("--optim lion", "adamw"),
        ("--augment blur", "flip and crop"),
        ("--task summaries", "seq2seq"),
        ("--task absent.py:Mine", "absent.py"),
        ("--task examples/coordinates_cnn.py:Absent", "no class Absent"),
        ("--config absent.yaml", "absent.yaml"),
        ("--resume", "--output_dir"),
        ("--early_stopping_patience 2", "--eval_steps"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(flags, words):
    with pytest.raises(UserError, match=words):
        read_config("train", flags.split())


@pytest.mark.parametrize("argv", [["--help"], ["--learning_rte", "1"]])
@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_help_and_typos_import_nothing_heavy(script, argv):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", script, *argv],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == (0 if argv == ["--help"] else 2)
    assert "evenstep.flags" in imported and not imported & {
        "torch",
        "transformers",
        "datasets",
        "accelerate",
        "numpy",
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--train_data", "absent.csv"], ["absent.csv"]),
        (["--text_column", "body"], ["body", "text", "label"]),
        (["--model", "./absent"], ["./absent", "--model"]),
        (["--model", "tests"], ["tests", "--model"]),
        (["--max_length", 65], ["--max_length", "64"]),
        (["--metrics", "./absent.py"], ["--metrics"]),
        (["--report_to", "comet_ml"], ["pip install comet_ml"]),
        (["--task", "causal-lm"], ["not a causal language model"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tiny, tmp_path, flags, words):
    train(tmp_path / "run", *tiny.job("text-classification"), *flags).refused(*words)
    assert not (tmp_path / "run").exists()


def test_eval_overwrites_nothing(tiny, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    flags = ["--model", tiny.model("gpt2"), "--eval_data", tiny.data("causal-lm", 7, 1)]
    evaluate(tmp_path, *flags).refused("already holds", "--output_dir")
    assert (tmp_path / "metrics.json").read_text() == "mine"
