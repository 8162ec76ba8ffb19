import subprocess
import sys

import pytest
import yaml

from evenstep.config import SHARED_FLAGS
from evenstep.errors import UserError
from evenstep.flags import read_config
from evenstep.tasks import DEFAULT_TASK
from tests.support.jobs import needs, own_task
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
    config = read_config("train", ["--text_column", text, f"--sheet={text}"])
    assert config.text_column == config.sheet == text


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
        ("--task summaries", f"{DEFAULT_TASK}.* or file.py:Class"),
        ("--task absent.py:Mine", "absent.py"),
        ("--task examples/coordinates_cnn.py:Absent", "no class Absent"),
        ("--config absent.yaml", "absent.yaml"),
        ("--resume", "--output_dir"),
        ("--text_column", "text_column"),
        ("my.csv", "follows no flag"),
        ("--early_stopping_patience 2 --eval_strategy no", "--eval_strategy to epoch"),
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
        (["--task", own_task("LanguageModel")], ["not a causal language model"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tiny, tmp_path, flags, words):
    train(tmp_path / "run", *tiny.job("classifier"), *flags).refused(*words)
    assert not (tmp_path / "run").exists()


def test_eval_overwrites_nothing(tiny, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    flags = tiny.job("language-model")
    evaluate(tmp_path, *flags).refused("already holds", "--output_dir")
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_a_built_in_tasks_option_is_a_flag_of_every_run(tiny, tmp_path):
    """Tasks of version 0.1 may read it from their config, and every config.yaml has it."""
    needs("seq2seq")
    config = read_config("train", ["--task", own_task("Pictures"), "--prefix", "to German: "])
    assert config.prefix == config.flat()["prefix"] == "to German: " and config.options == {"pictures": 12}
    assert read_config("train", ["--task", "seq2seq", "--prefix", "a"]).options == {"prefix": "a"}
    run = train(tmp_path, *tiny.job("causal-lm"), "--prefix", "a", "--max_steps", 1).ok()
    assert (
        run.output.count("ignores it") == 1
        and "--prefix is for seq2seq, and causal-lm ignores it" in run.output
    )


def test_every_shared_flag_of_a_stored_run_is_known_and_keeps_its_place_in_eval():
    stored = yaml.safe_load((ROOT / "tests/fixtures/format_1/stopped/config.yaml").read_text())
    assert stored.keys() - SHARED_FLAGS.keys() == {"block_size", "image_size", "augment", "prefix"}
    in_eval = {name for name, flag in SHARED_FLAGS.items() if flag.in_eval}
    assert {
        "seed",
        "batch_size",
        "model",
        "tf32",
        "metrics",
        "encoding",
        "num_beams",
        "max_length",
    } <= in_eval
    assert not in_eval & {"learning_rate", "eval_steps", "resume", "balance", "torch_compile", "lora"}


OWN_OPTION = """
from dataclasses import dataclass
from tests.support.tasks import Pictures

class Mine(Pictures):
    @dataclass
    class Options(Pictures.Options):
        {name}: int = 1
"""


@pytest.mark.parametrize("name", ["revision", "freeze", "train_file"])
def test_a_tasks_option_wins_over_a_newer_flag(tmp_path, name):
    (tmp_path / "task.py").write_text(OWN_OPTION.format(name=name))
    run = train(tmp_path / "run", "--task", f"{tmp_path}/task.py:Mine", f"--{name}", 3, "--max_steps", 1).ok()
    for script, flags in (("eval", ["--model"]), ("train", ["--resume", "--output_dir"])):
        config = read_config(script, [*flags, run.folder])
        assert (config.options[name], config.revision, config.freeze, config.train_data) == (3, *[None] * 3)


def test_a_tasks_option_may_not_have_the_name_of_a_flag_of_the_first_release(tmp_path):
    (tmp_path / "task.py").write_text(OWN_OPTION.format(name="batch_size"))
    with pytest.raises(UserError, match="`batch_size` is already a flag"):
        read_config("train", ["--task", f"{tmp_path}/task.py:Mine"])
