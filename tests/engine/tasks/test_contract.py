"""What a task of one's own can rely on."""

import json

import numpy as np
import pytest
import torch

from evenstep import Column, UserError
from evenstep.cli.flags import read_config
from evenstep.config import Config
from evenstep.engine.data.splits import load_splits
from evenstep.tasks import pad
from tests.support import faults
from tests.support.jobs import EXACT, assert_same_predictions, needs, write_rows
from tests.support.launch import evaluate, train
from tests.support.tasks import Pictures

SUBCLASS = """
import random
from evenstep.tasks import TextClassification

class Weighted(TextClassification):
    def fit(self, rows):
        lines = [row["_line"] for row in rows]
        return super().fit(rows) | {"weight": random.SystemRandom().uniform(2, 3), "lines": lines}

    def loss(self, logits, batch):
        return super().loss(logits, batch) * self.state["weight"]
"""


def test_fit_sees_only_training_rows_and_its_result_is_kept_for_a_resume_and_for_eval(tiny, tmp_path):
    def state():
        return json.loads((tmp_path / "run/run.json").read_text())["state"]

    needs("text-classification")
    (tmp_path / "task.py").write_text(SUBCLASS)
    data = write_rows(
        tmp_path / "rows.jsonl", [{"text": f"sun {n}", "label": f"only {n}"} for n in range(10)]
    )
    flags = ["--task", f"{tmp_path}/task.py:Weighted", "--model", tiny.model("bert"), "--train_data", data]
    assert train(tmp_path / "run", *flags, *EXACT, hooks=[faults.signal_in_step(2)]).status == 143
    fitted = state()
    run = train(tmp_path / "run", "--resume").ok()
    (held_out,) = run.predictions
    assert state() == fitted and {*range(1, 11)} - {*fitted["lines"]} == {held_out["line"]}
    assert held_out["label"] == f"only {held_out['line'] - 1}"
    assert_same_predictions(evaluate(tmp_path / "again", "--model", run.folder).ok(), run)


def test_a_state_that_is_not_json_is_refused_before_training():
    class Mine(Pictures):
        def fit(self, rows):
            return {"mean": np.zeros(3)}

    with pytest.raises(UserError, match="ndarray .* .tolist()"):
        load_splits(Mine(Config()), Config())


def test_pad_keeps_whole_numbers_and_floats_as_they_are():
    for sequences, dtype in (([[1, 2], []], torch.int64), ([[1, 2], torch.tensor([0.25])], torch.float32)):
        padded = pad(sequences, 0, 3, left=True)
        assert padded.dtype == dtype and padded.tolist() == [[0, 1, 2], [0, 0, sum(sequences[1])]]


def test_a_column_of_an_unknown_kind_is_refused():
    with pytest.raises(UserError, match="'number'.*`label`"):
        Column("age", kind="number")


@pytest.mark.parametrize("name", ["text-classification", "causal-lm"])
def test_a_subclasss_own_encode_is_the_one_that_runs(tiny, name):
    config = read_config("train", tiny.job(name))

    class FirstWord(config.task_class):
        def encode(self, row):
            return super().encode(row | {"text": row["text"].split()[0]})

    lengths = load_splits(FirstWord(config), config)[0].examples.lengths
    assert set(lengths) == {3 if name == "text-classification" else 2}  # with the special tokens
