"""Held-out rows are really held out, and an evaluation file is held to the training file."""

import random

import numpy as np
import pytest

from evenstep.cli.flags import read_config
from evenstep.config import Config
from evenstep.engine.data.overlap import hold_out
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.building import make_task
from evenstep.lib.errors import UserError
from tests.support.jobs import LABELS, WORDS, needs, write_rows
from tests.support.launch import evaluate, train

TEXTS = [f"{first} {second}" for first in WORDS[:8] for second in WORDS[8:]]


def labelled(texts, first=0):
    return [{"text": text, "label": LABELS[index % 3]} for index, text in enumerate(texts, first)]


@pytest.fixture
def classifier(tiny):
    return ["--task", needs("text-classification"), "--model", tiny.model("bert"), "--max_steps", 1]


@pytest.fixture
def splits(tiny):
    def splits(data, *flags, task="text-classification", model="bert"):
        words = ["--task", needs(task), "--model", tiny.model(model), "--train_data", data, *flags]
        return load_splits(make_task(config := read_config("train", words)), config)

    return splits


def texts_of(split):
    return [row["text"] for row in split.rows]


@pytest.mark.parametrize("respell", [str, str.upper, lambda text: f" {text.replace(' ', '  ')}\n"])
def test_rows_with_one_input_stay_on_one_side_whatever_their_labels(splits, tmp_path, respell):
    rows = labelled([*TEXTS, *map(respell, TEXTS), *TEXTS])
    trained, held = splits(write_rows(tmp_path / "rows.jsonl", rows))
    sides = [{" ".join(text.lower().split()) for text in texts_of(split)} for split in (trained, held)]
    assert not sides[0] & sides[1] and held.seen_in_training == 0
    assert (len(trained.rows), len(held.rows)) == (174, 18)


@pytest.mark.parametrize(
    ("task", "model", "row"),
    [
        ("chat", "llama", lambda text, other: {"prompt": text, "completion": other}),
        ("seq2seq", "t5", lambda text, other: {"source": text, "target": other}),
        ("token-classification", "bert", lambda text, other: {"tokens": text.split(), "tags": ["O", other]}),
        ("causal-lm", "gpt2", lambda text, other: {"text": text}),
    ],
)
def test_each_task_knows_its_input(splits, tmp_path, task, model, row):
    rows = [row(text, other) for other in ("sun", "rain") for text in TEXTS]
    held = splits(write_rows(tmp_path / "rows.jsonl", rows), task=task, model=model)[1]
    lines = [row["_line"] for row in held.rows]
    assert len(lines) == 12 and [line + len(TEXTS) for line in lines[:6]] == lines[6:]


def test_the_share_is_met_as_closely_as_the_groups_allow():
    for seed in range(30):
        inputs = np.array(random.Random(seed).choices(range(60), weights=range(1, 61), k=200))
        kept, held = hold_out(200, inputs, Config(seed=seed))
        assert sorted([*kept, *held]) == list(range(200)) and 18 <= len(held) <= 20
        assert not set(inputs[kept]) & set(inputs[held])
    assert len(hold_out(10, np.repeat([0, 1], 5), Config())[1]) == 5
    assert len(hold_out(10, np.zeros(10), Config())[1]) == 0


def test_a_stream_trains_on_no_later_repeat_of_a_held_out_row(splits, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", labelled(TEXTS * 3))
    trained, held = splits(data, "--streaming", "--shuffle_rows", 40)
    seen = [row["text"] for batch in trained.stream.global_batches(None) for row in batch.rows]
    assert len(held.rows) == 4 and sorted(seen) == sorted([*set(TEXTS) - set(texts_of(held))] * 3)


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_the_evaluation_file_is_no_part_of_a_training_folder(splits, tmp_path, pattern):
    write_rows(tmp_path / "first.jsonl", labelled(TEXTS[:9]))
    write_rows(tmp_path / "second.jsonl", labelled(TEXTS[9:12]))
    trained, held = splits(
        tmp_path / pattern, "--eval_data", tmp_path / "../" / tmp_path.name / "second.jsonl"
    )
    assert (texts_of(trained), texts_of(held), held.seen_in_training) == (TEXTS[:9], TEXTS[9:12], 0)


def test_rows_that_were_trained_on_are_scored_and_counted_by_both_scripts(classifier, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", labelled(TEXTS[:9]))
    held = write_rows(tmp_path / "held.jsonl", labelled(TEXTS[6:11], first=1))
    run = train(tmp_path / "run", *classifier, "--train_data", data, "--eval_data", held).ok()
    assert (run.metrics["examples"], run.metrics["seen_in_training"]) == (5, 3)
    assert "3 were also trained on" in (run.folder / "report.html").read_text()
    assert "seen_in_training" in (run.folder / "model/README.md").read_text()
    data.unlink()
    other = write_rows(tmp_path / "other.jsonl", labelled(TEXTS[8:12]))
    scored = evaluate(tmp_path / "out", "--model", run.folder, "--eval_data", other).ok()
    assert scored.metrics["seen_in_training"] == 1


def test_a_row_without_a_label_is_predicted_and_a_truncated_one_is_counted(classifier, tiny, tmp_path):
    (held := tmp_path / "held.csv").write_text(
        f"text,label\nsun,red\nrain,\n{'hill ' * 30},blue\nroad,#N/A\n"
    )
    flags = ["--train_data", tiny.data("text-classification", 11), "--eval_data", held, "--max_length", 20]
    run = train(tmp_path / "run", *classifier, *flags, processes=2).ok()
    for result in (run, evaluate(tmp_path / "out", "--model", run.folder, "--eval_data", held).ok()):
        lines = result.predictions
        assert all(line["prediction"] in LABELS for line in lines)
        assert [("loss" in line, "truncated" in line) for line in lines] == [(1, 0), (0, 0), (1, 1), (0, 0)]
        assert (result.metrics["examples"], result.metrics["truncated"]) == (2, 1)
        assert result.metrics["loss"] == pytest.approx((lines[0]["loss"] + lines[2]["loss"]) / 2)


def test_a_spare_column_of_the_training_file_is_never_the_label(classifier, tmp_path):
    (data := tmp_path / "a.csv").write_text("id,verified,text,target\n0,0,sun,1\n1,1,rain,0\n2,1,hill,1\n")
    (held := tmp_path / "b.csv").write_text("id,verified,text\n8,0,road\n9,1,boat\n10,1,tree\n11,0,bird\n")
    train(tmp_path / "run", *classifier, "--train_data", data, "--eval_data", held).refused(
        "`target`", "eval.py"
    )
    run = train(tmp_path / "run", *classifier, "--train_data", data, "--eval_share", 0).ok()
    lines = evaluate(tmp_path / "out", "--model", run.folder, "--eval_data", held).ok().predictions
    assert len(lines) == 4 and not any("label" in line for line in lines)


@pytest.mark.parametrize(
    ("trained", "held", "expected"),
    [
        (["250.0", "250.00", "V45"], ["250.00", "250.0"], ["250.00", "250.0"]),
        (["good", "bad"], ["GOOD", "Bad."], ["good", "bad"]),
        (["0.5", "2.25"], ["1", "2"], [1.0, 2.0]),
        (["0", "1"], ["1.0", "0.0"], [1, 0]),
    ],
)
def test_an_evaluation_file_holds_what_the_training_file_does(splits, tmp_path, trained, held, expected):
    for name, cells in {"a.csv": trained, "b.csv": held}.items():
        (tmp_path / name).write_text("text,label\n" + "".join(f"sun,{cell}\n" for cell in cells))
    found = [row["label"] for row in splits(tmp_path / "a.csv", "--eval_data", tmp_path / "b.csv")[1].rows]
    assert found == expected and list(map(type, found)) == list(map(type, expected))


def test_a_fraction_in_an_evaluation_file_of_classes_is_refused(splits, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nsun,1\nrain,2\n")
    (tmp_path / "b.csv").write_text("text,label\nsun,1\nrain,1.5\n")
    with pytest.raises(UserError, match="b.csv, line 3.*1.5"):
        splits(tmp_path / "a.csv", "--eval_data", tmp_path / "b.csv")
