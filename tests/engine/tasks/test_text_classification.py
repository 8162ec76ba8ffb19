import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score, mean_squared_error

from evenstep.engine.reporting.card import model_card
from tests.support.encoding import encoded
from tests.support.jobs import MODELS, WORDS, write_rows
from tests.support.launch import evaluate, train


def run_on(tiny, tmp_path, text, *flags):
    (tmp_path / "rows.csv").write_text(text)
    data = ["--train_data", tmp_path / "rows.csv", "--eval_data", tmp_path / "rows.csv"]
    return train(
        tmp_path / "run",
        "--model",
        tiny.model("bert"),
        *data,
        "--max_steps",
        3,
        "--learning_rate",
        0.01,
        *flags,
    )


def own_losses(run, texts, labels, pairs=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "model")
    inputs = [
        tokenizer(text, pair, return_tensors="pt") for text, pair in zip(texts, pairs or [None] * len(texts))
    ]
    return [model(**one, labels=torch.tensor([label])).loss.item() for one, label in zip(inputs, labels)]


def test_a_pair_with_fractions_is_a_regression(tiny, tmp_path):
    firsts, seconds, scores = (
        WORDS[:6],
        [" ".join(WORDS[:i]) for i in range(1, 7)],
        [0.5, 1.0, 2.25, 3.0, 4.5, 5.0],
    )
    rows = "".join(f"{a},{b},{score}\n" for a, b, score in zip(firsts, seconds, scores))
    run = run_on(tiny, tmp_path, "sentence1,sentence2,score\n" + rows).ok()
    assert [line["loss"] * np.var(scores) for line in run.predictions] == pytest.approx(
        own_losses(run, firsts, scores, seconds), rel=1e-4
    )
    assert run.metrics["mse"] == pytest.approx(
        mean_squared_error(scores, [line["prediction"] for line in run.predictions])
    )
    assert "pearson" in run.metrics


@pytest.mark.parametrize(
    ("header", "cells", "flags"),
    [
        ("label", ["a|c", "b", "a|b|c", "c"], ["--label_separator", "|"]),
        ("label", ["\"['a', 'c']\"", "['b']", "\"['a', 'b', 'c']\"", "['c']"], []),
        ("a,b,c", ["1,0,1", "0,1,0", "1,1,1", "0,0,1"], ["--label_column", "a,b,c"]),
    ],
)
def test_multi_label_in_each_spelling(tiny, tmp_path, header, cells, flags):
    run = run_on(
        tiny, tmp_path, f"text,{header}\n" + "".join(f"{w},{c}\n" for w, c in zip(WORDS, cells)), *flags
    ).ok()
    present = [[1.0, 0, 1], [0, 1.0, 0], [1.0, 1, 1], [0, 0, 1.0]]
    assert [line["label"] for line in run.predictions] == [["a", "c"], ["b"], ["a", "b", "c"], ["c"]]
    assert [line["loss"] for line in run.predictions] == pytest.approx(
        own_losses(run, WORDS[:4], present), rel=1e-4
    )
    predicted = [[name in line["prediction"] for name in "abc"] for line in run.predictions]
    assert run.metrics["f1"] == pytest.approx(f1_score(present, predicted, average="macro", zero_division=0))
    assert run.metrics["targets"] == 4


def test_class_numbers_of_two_classes_are_not_taken_for_flags(tiny, tmp_path):
    run = run_on(tiny, tmp_path, 'text,label\nsun,[0]\nrain,"[0, 1]"\nhill,[1]\n').ok()
    again = evaluate(tmp_path / "out", "--model", run.folder).ok()
    assert [line["label"] for line in again.predictions] == [[0], [0, 1], [1]]


def test_a_word_among_fractions_is_refused_with_its_line(tiny, tmp_path):
    run_on(tiny, tmp_path, "text,score\nsun,0.5\nrain,n/a\nhill,2\n").refused(
        "line 3", "n/a", "--problem_type"
    )


def test_numbers_as_classes_keep_their_values(tiny, tmp_path):
    run = run_on(tiny, tmp_path, "text,label\nsun,10\nrain,2\nhill,1.0\nroad,1\n").ok()
    assert [line["label"] for line in run.predictions] == [10, 2, 1, 1]
    assert json.loads((run.folder / "model/config.json").read_text())["id2label"] == {
        "0": "1",
        "1": "2",
        "2": "10",
    }


def test_markup_is_shown_as_typed(tiny, tmp_path):
    run = run_on(tiny, tmp_path, "text,label\nsun,[bold]\nrain,[Bold]\nhill,<script>\n").ok()
    assert "`[bold]` and `[Bold]` are one class" in run.output and "<script>" in run.output
    page = (run.folder / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "[bold]" in page
    card = (run.folder / "model/README.md").read_text()
    assert "rows.csv" in card and str(tmp_path) not in card and f"{run.metrics['accuracy']:.4f}" in card


def test_an_unseen_label_is_refused_with_its_line(tiny, tmp_path):
    run = train(tmp_path / "run", *tiny.job("text-classification"), "--max_steps", 1).ok()
    (tmp_path / "new.csv").write_text("text,label\nsun,red\nrain,neutral\n")
    evaluate(tmp_path / "out", "--model", run.folder, "--eval_data", tmp_path / "new.csv").refused(
        "neutral", "line 3"
    )


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("task", ["text-classification", "seq2seq"])
def test_little_of_a_long_row_is_tokenized_and_the_tokens_are_the_same(tiny, task, side):
    task = encoded(task, tiny.model(MODELS[task]), tiny.data(task, 3), "--max_length", 20).task
    text, tokenizer, seen = " " * 150_000 + " ".join(WORDS * 20_000), task.tokenizer, []
    tokenizer.truncation_side = side
    expected, plain = tokenizer(text, truncation=True, max_length=20)["input_ids"], tokenizer._encode_plus
    tokenizer._encode_plus = lambda text, **how: seen.append(len(str(text))) or plain(text, **how)
    example = task.encode({"text": text, "label": "red"})
    assert example.data["input_ids"] == expected and example.truncated and max(seen) < len(text) / 4


def test_a_row_of_many_classes_takes_little_room(tiny, tmp_path):
    names = [f"class {number}" for number in range(5000)]
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "sun", "labels": [names[7], names[4000]]}])
    result = encoded("text-classification", tiny.model("bert"), data, "--labels", *names)
    stored = result.split.examples.data
    assert stored.values.content.nbytes < 500 and stored[0]["label"] == [n in (7, 4000) for n in range(5000)]
    assert sys.getsizeof(result.task.metric_value([names[7]])) < 2 * 5000


def test_the_card_keeps_names_and_settings_as_text(tiny, tmp_path):
    base = shutil.copytree(tiny.model("t5"), tmp_path / "a`<img src=x>`")
    data = shutil.copy(tiny.data("seq2seq", 3), tmp_path / "\x1b[2J.jsonl")
    task = encoded("seq2seq", base, data, "--prefix", "/fix en/de: ").task
    card = model_card(task, task.config, {}, {"training": {"rows": 3}}, {})
    assert "<img" in card and "<img" not in re.sub("`[^`\n]*`", "", card)
    assert "\x1b" not in card and "`/fix en/de:`" in card and str(tmp_path) not in card
