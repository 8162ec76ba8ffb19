import re
import shlex
import subprocess
import sys

import pytest
import yaml

from evenstep.cli.flags import read_config
from evenstep.cli.task_classes import DEFAULT_TASK
from evenstep.config import SHARED_FLAGS
from evenstep.lib.errors import UserError
from tests.support.encoding import encoded
from tests.support.jobs import needs, own_task, write_rows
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
        ("my.csv", "[Uu]nrecognized arguments: my.csv"),
        ("--early_stopping_patience 2 --eval_strategy no", "--eval_strategy to epoch"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(flags, words):
    with pytest.raises(UserError, match=words):
        read_config("train", flags.split())


@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_help_imports_nothing_heavy(script):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", script, "--help"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0 and "--batch_size" in run.stdout
    assert "evenstep.cli.parsing" in imported and not imported & {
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
        (["--metrics", "./absent.py"], ["the metric './absent.py'"]),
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


def test_an_option_is_a_flag_of_its_own_task_alone(capsys):
    assert read_config("train", ["--task", needs("seq2seq"), "--prefix", "a"]).options == {"prefix": "a"}
    with pytest.raises(UserError, match="--prefix: There is no such flag, for this task"):
        read_config("train", ["--task", own_task("Pictures"), "--prefix", "a"])
    with pytest.raises(SystemExit):
        read_config("train", ["--task", own_task("Pictures"), "--help"])
    assert "--pictures" in (shown := capsys.readouterr().out) and "--prefix" not in shown


@pytest.mark.parametrize(
    ("word", "items"),
    [
        ("[deleted]", ["[deleted]"]),
        ("[deleted],[removed]", ["[deleted]", "[removed]"]),
        ("suppress_tokens=[5,6]", ["suppress_tokens=[5,6]"]),
        ("min_length=0, bad_words_ids=[[1,2],[3]]", ["min_length=0", "bad_words_ids=[[1,2],[3]]"]),
    ],
)
def test_an_item_of_a_list_keeps_its_brackets(tmp_path, word, items):
    assert read_config("train", ["--ignore_labels", word]).ignore_labels == items
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"ignore_labels": word, "labels": [word]}))
    config = read_config("train", ["--config", tmp_path / "job.yaml"])
    assert (config.ignore_labels, config.labels) == (items, [word])


@pytest.mark.parametrize("dashes", ["-", "--", "---"])
def test_the_flag_that_a_placeholder_of_dashes_asks_for_is_taken(tiny, tmp_path, dashes):
    rows = [{"text": "sun", "label": label} for label in ("a", "b", dashes)]
    job = ["text-classification", tiny.model("bert"), write_rows(tmp_path / "rows.jsonl", rows)]
    with pytest.raises(UserError, match="missing label") as raised:
        encoded(*job)
    advice = shlex.split(re.search("--ignore_labels.*", str(raised.value))[0])
    assert encoded(*job, *advice).classes == [["a"], ["b"]]


def test_options_of_any_type_are_parsed(tmp_path):
    fields = [
        "sizes: list[int] | None = None",
        "rate: float = 0.5",
        "train_file: str = ''",
        "on: bool = True",
        "kind: Literal[1, 2] = 1",
        "one: Sequence[int] = ()",
    ]
    (tmp_path / "task.py").write_text(OWN_OPTION.format(field="\n        ".join(fields)))
    for sizes in (["1", "2"], ["1,2"]):
        words = [
            "--sizes",
            *sizes,
            "--rate",
            "1",
            "--train_file",
            "007",
            "--on",
            "false",
            "--kind",
            "2",
            "--one",
            "[3]",
        ]
        config = read_config("train", ["--task", f"{tmp_path}/task.py:Mine", *words])
        assert config.options == {
            "pictures": 12,
            "sizes": [1, 2],
            "rate": 1,
            "train_file": "007",
            "on": False,
            "kind": 2,
            "one": [3],
        }
        assert config.train_data is None and type(config.options["rate"]) is float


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
from typing import Literal, Sequence
from tests.support.tasks import Pictures

class Mine(Pictures):
    @dataclass
    class Options(Pictures.Options):
        {field}
"""


def test_a_tasks_option_may_not_have_the_name_of_a_flag(tmp_path):
    (tmp_path / "task.py").write_text(OWN_OPTION.format(field="batch_size: int = 1"))
    with pytest.raises(UserError, match="`batch_size` is already a flag"):
        read_config("train", ["--task", f"{tmp_path}/task.py:Mine"])
