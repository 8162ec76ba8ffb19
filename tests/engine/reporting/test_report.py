import math
import random
import re
import sys
from html.parser import HTMLParser

import pytest
from sklearn.metrics import precision_recall_fscore_support

from evenstep.engine.reporting.charts import MOST_POINTS, thin
from evenstep.engine.reporting.report import write_report


class Page(HTMLParser):
    """A page as a browser reads it: its tags, its texts, and the table rows under each heading."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts, self.tables = source, [], [], [], {}
        self.inside = self.heading = None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs
        self.inside = tag
        if tag == "tr":
            self.tables.setdefault(self.heading, []).append([])

    def handle_endtag(self, tag):
        self.inside = None

    def handle_data(self, data):
        self.texts.append(data)
        if self.inside == "h2":
            self.heading = data
        elif self.inside in ("td", "th"):
            self.tables[self.heading][-1].append(data)


@pytest.fixture
def report(tmp_path):
    def write(**given):
        empty = {"title": "Run", "kind": "other", "metrics": {}, "scored": [], "log": [], "config": {}}
        write_report(
            tmp_path / "report.html", **empty | {"versions": {}, "describe": "row {}".format} | given
        )
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def lines(**columns):
    return [{"index": i, **dict(zip(columns, row))} for i, row in enumerate(zip(*columns.values()))]


def test_scores_of_77_classes_agree_with_scikit_learn(report):
    rng = random.Random(0)
    labels = [rng.randrange(76) for _ in range(900)]
    predictions = [label if label and rng.random() < 0.7 else rng.randrange(1, 77) for label in labels]
    page = report(kind="classes", scored=lines(label=labels, prediction=predictions))
    shown = [row for row in page.tables["Classes"] if row[0] != "Class"]
    expected = [
        [str(name), f"{precision:.3f}", f"{recall:.3f}", f"{f1:.3f}", str(support)]
        for name, (precision, recall, f1, support) in enumerate(
            zip(*precision_recall_fscore_support(labels, predictions, zero_division=0))
        )
    ]
    assert sorted(shown) == sorted(expected)
    assert [row[3] for row in shown] == sorted(row[3] for row in shown)
    assert "The other 65 classes" in page.texts


def test_confusions_are_commonest_first(report):
    page = report(kind="classes", scored=lines(label=[0, 0, 1, 1, 1, None], prediction=[0, 1, 0, 0, 1, 1]))
    assert page.tables["Commonest confusions"][1:] == [["1", "0", "2"], ["0", "1", "1"]]


def test_multi_label(report):
    scored = lines(label=[["a", "b"], ["a"], [], []], prediction=[["a", "c"], [], ["a"], []])
    page = report(kind="classes", scored=scored)
    assert page.tables["Classes"][-1] == ["a", "0.500", "0.500", "0.500", "2"]
    assert page.tables["Commonest confusions"][1:] == [
        ["b", "c", "1"],
        ["a", "nothing", "1"],
        ["nothing", "a", "1"],
    ]


def test_many_added_classes_are_not_each_paired_with_each_missed_one(report):
    page = report(kind="classes", scored=lines(label=[["a", "b"]], prediction=[list(map(str, range(99)))]))
    assert all("nothing" in row for row in page.tables["Commonest confusions"][1:])


def test_unlabelled_rows_are_counted_and_sampled(report):
    page = report(kind="classes", scored=lines(prediction=["no", "yes", "yes"]))
    assert list(page.tables) == ["Predicted classes", "Sample predictions"]
    assert page.tables["Predicted classes"][1:] == [["yes", "2"], ["no", "1"]]
    assert page.tables["Sample predictions"][:2] == [["Index", "Input", "Prediction"], ["0", "row 0", "no"]]


def test_worst_examples_are_by_loss(report):
    scored = lines(prediction=[1.5, 7.389056, [0.25, 1 / 3], 2.0], loss=[0.4, 2.0, math.nan, None])
    assert report(scored=scored).tables["Worst examples"] == [
        ["Index", "Input", "Prediction", "Loss"],
        ["2", "row 2", "0.25, 0.3333", "nan"],
        ["1", "row 1", "7.389", "2.000"],
        ["0", "row 0", "1.5", "0.4000"],
    ]


def test_generations_stand_beside_their_references(report):
    page = report(kind="text", scored=lines(label=["Guten Tag", "Tschüss"], prediction=["Hallo", ""]))
    assert page.tables["Sample generations"] == [
        ["Index", "Input", "Reference", "Generation"],
        ["0", "row 0", "Guten Tag", "Hallo"],
        ["1", "row 1", "Tschüss", "nothing"],
    ]


def test_only_shown_rows_are_described_and_long_texts_are_cut(report):
    asked = []

    def describe(index):
        asked.append(index)
        return "start " + "word " * 5000 + "end"

    scored = lines(prediction=["a"] * 50_000, loss=range(50_000))
    page = report(kind="text", scored=scored, describe=describe)
    shown = page.tables["Sample generations"][1:] + page.tables["Worst examples"][1:]
    assert asked == [int(row[0]) for row in shown] == [*range(0, 50_000, 5000), *range(49_999, 49_989, -1)]
    assert re.fullmatch(r"start (word ){50,60}\[…\] (word ){15,20}end", shown[0][1])


@pytest.mark.parametrize("kind", ["classes", "text", "other"])
def test_no_rows_and_no_curves(report, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = report(
        kind=kind,
        metrics={"loss": 0.123456, "targets": 51362.0},
        log=[{"step": 1, "loss": None}],
        config={"learning_rate": 1.23456e-5, "dropout": None},
        versions={"torch": "2.13.0"},
    )
    assert {"No rows were evaluated.", "0.1235", "51,362", "1.23456e-05", "2.13.0"} <= set(page.texts)
    assert "dropout" not in page.texts
    assert not {"svg", "table"} & set(page.tags)


def test_users_text_stays_text_on_a_page_that_needs_nothing_else(report):
    text = '<script>alert("x")</script> [bold] $\\x$ & {{ 1 }}'
    page = report(
        title=text,
        kind="classes",
        metrics={text: 1.0},
        scored=lines(label=[text], prediction=["half \ud83d"], loss=[1.0]),
        describe=lambda index: text,
        log=[{"step": step, "loss": 1 / step, f"eval_{text}": step} for step in (1, 2)],
        config={text: text},
        versions={text: text},
    )
    assert page.tables["Worst examples"][1] == ["0", text, text, "half ?", "1.000"]
    assert f"Evaluation {text}" in page.texts
    assert page.source.startswith("<!doctype html>")
    assert not {"script", "link", "img"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))


def test_one_step_is_drawn_as_a_dot(report, recwarn):
    log = [
        {"step": 1, "loss": 0.7, "loss_box": 0.2, "learning_rate": 0.0, "grad_norm": math.inf},
        {"step": 1, "eval_loss": 0.6, "eval_accuracy": 0.5},
    ]
    page = report(log=log)
    assert re.findall("<b>(.*)</b>", page.source) == ["Loss", "Training loss_box", "Learning rate"]
    assert len(re.findall("<use [^>]*fill: #(?:3b6ea5|c8702a)", page.source)) == 4
    assert [warning for warning in recwarn if warning.category in (UserWarning, RuntimeWarning)] == []


def test_a_long_curve_stays_small_and_keeps_its_spike(report):
    points = dict.fromkeys(range(100_000), 1.0) | {54_321: 501.0}
    steps, means, lows, highs = thin(points)
    assert (len(steps), means.max(), lows.max(), highs.max()) == (MOST_POINTS, 2, 1, 501)
    page = report(log=[{"step": step, "loss": loss} for step, loss in points.items()])
    assert page.tags.count("svg") == 1
    assert len(page.source) < 50_000


def test_any_logged_number_gets_a_chart(report):
    log = [
        {"step": n, "epoch": 1, "loss": 0.5, "tokens": 9, "entropy": n / 2, "phase": "warm"} for n in (1, 2)
    ]
    assert re.findall("<b>(.*)</b>", report(log=log).source) == ["Loss", "Training entropy"]
