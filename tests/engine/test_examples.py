"""What is particular to each example. test_exactness.py holds them to the promise."""

import csv
import json

import numpy as np
import pytest
import torch

from evenstep import UserError
from evenstep.cli.flags import read_config
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.building import make_task
from tests.support.checkout import loaded_by_card
from tests.support.jobs import EXACT, write_rows
from tests.support.launch import train

CONTEXT = "boat tree sun rain hill road bird lamp salt door milk wind sun rain stone bread chair river"
SECOND = CONTEXT.rindex("sun rain")


def task_for(tiny, name, *flags):
    return make_task(read_config("train", [*tiny.job(name), *flags]))


def write_questions(path, form):
    answer, row = {"text": "sun rain", "answer_start": SECOND}, {"question": "wind", "context": CONTEXT}
    if form == "squad":
        paragraph = {"context": CONTEXT, "qas": [{"id": "a", "question": "wind", "answers": [answer]}]}
        path.write_text(json.dumps({"version": "1.1", "data": [{"title": "t", "paragraphs": [paragraph]}]}))
    elif form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([[*row, "answer", "answer_start"], [*row.values(), *answer.values()]])
    else:
        write_rows(path, [row | {"answers": {key: [value] for key, value in answer.items()}}] * 2)
    return path


@pytest.mark.parametrize(("form", "suffix"), [("squad", "json"), ("hub", "jsonl"), ("csv", "csv")])
def test_only_the_windows_that_hold_the_answer_point_at_it(tiny, tmp_path, form, suffix):
    data = write_questions(tmp_path / f"questions.{suffix}", form)
    task = task_for(tiny, "question-answering", "--train_data", data)
    windows = [example.data for example in task.encode(load_splits(task, task.config)[0].rows[0])]
    spans = [(one["offsets"][one["ends"][0]][0], one["offsets"][one["ends"][1]][1]) for one in windows]
    assert spans == [(-1, -1), (SECOND, SECOND + 8), (SECOND, SECOND + 8)]
    assert max(len(one["input_ids"]) for one in windows) == 14 and windows[-1]["offsets"][-2][1] == len(
        CONTEXT
    )


def test_an_answer_that_is_not_in_its_context_is_refused(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"question": "wind", "context": "sun", "answer": "moon"}] * 2)
    with pytest.raises(UserError, match="a.jsonl, 'wind': the answer 'moon'"):
        load_splits(task := task_for(tiny, "question-answering", "--train_data", data), task.config)


def test_answers_are_scored_by_squads_rules(tiny):
    pairs = [("The Old Mill!", ["x", "old mill"]), ("red red boat", ["a red ship"]), ("", ["sun"])]
    lines = [{"prediction": found, "label": right} for found, right in pairs]
    scores = task_for(tiny, "question-answering").measure(lines, 0)
    assert scores == pytest.approx({"exact_match": 1 / 3, "f1": (1 + 0.4) / 3})


def test_masks_change_with_the_epoch_and_not_in_evaluation(tiny):
    task = task_for(tiny, "masked-lm", "--max_length", 64)
    first, second = task.encode({"text": " ".join([CONTEXT] * 4)})
    assert (first.length, first.targets, second.length, second.targets) == (64, 9, 12, 2)
    drawn = [task.load(first.data, np.random.default_rng(epoch)) for epoch in range(200)]
    hidden, ids = (
        np.array([one["labels"] != -100 for one in drawn]),
        np.array([one["input_ids"] for one in drawn]),
    )
    assert set(hidden.sum(axis=1)) == {9} and hidden.any(axis=0).tolist() == [False, *[True] * 62, False]
    assert (ids[hidden] == task.tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.04)
    assert np.array_equal(task.load(first.data, None)["labels"], task.load(first.data, None)["labels"])


def test_sentence_transformers_loads_the_embeddings_and_gets_the_runs_loss(tiny, tmp_path, monkeypatch):
    texts = [("sun rain", "hill"), ("road", "boat tree bird"), ("lamp salt door", "milk wind")]
    data = write_rows(tmp_path / "pairs.jsonl", [{"anchor": a, "positive": b} for a, b in texts])
    flags = [
        *tiny.job("sentence-embedding"),
        *EXACT,
        "--eval_data",
        data,
        "--group_size",
        4,
        "--max_steps",
        2,
    ]
    run = train(tmp_path / "run", *flags).ok()
    model = loaded_by_card(run.folder / "model", monkeypatch)["model"]
    anchors, matches = (
        model.encode(list(side), convert_to_tensor=True, device="cpu") for side in zip(*texts)
    )
    loss = torch.nn.functional.cross_entropy(20 * anchors @ matches.T, torch.arange(3))
    assert (run.metrics["loss"], run.metrics["targets"]) == (pytest.approx(loss.item(), rel=1e-4), 3)


def test_a_pair_that_shares_a_text_is_no_negative(tiny):
    example = task_for(tiny, "sentence-embedding").encode({"pairs": [("a", "x"), ("b", "x"), ("c", "y")]})
    assert example.data["rivals"].tolist() == [[True, False, True], [False, True, True], [True, True, True]]


@pytest.mark.parametrize("form", ["squad", "hub"])
def test_a_question_without_an_answer_is_trained_on_and_scored(tiny, tmp_path, form):
    asked = {"wind": [{"text": "hill", "answer_start": 9}], "milk": []}
    if form == "squad":
        qas = [{"question": q, "answers": found, "is_impossible": not found} for q, found in asked.items()]
        rows = [{"paragraphs": [{"context": "sun rain hill", "qas": qas}]}] * 2
    else:
        columns = {
            q: {k: [a[k] for a in found] for k in ("text", "answer_start")} for q, found in asked.items()
        }
        rows = [{"question": q, "context": "sun rain hill", "answers": one} for q, one in columns.items()]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [*tiny.job("question-answering"), "--train_data", data, "--eval_data", data, "--dropout", 0]
    run = train(
        tmp_path / "run", *flags, "--learning_rate", 0.01, "--max_steps", 40, "--report_to", "none"
    ).ok()
    assert [line["prediction"] for line in run.predictions[:2]] == ["hill", ""] and run.metrics["f1"] == 1
    guessed = [line | {"prediction": "hill"} for line in run.predictions]
    assert task_for(tiny, "question-answering").measure(guessed, 0) == {"exact_match": 0.5, "f1": 0.5}
