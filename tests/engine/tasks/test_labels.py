import datasets
import openpyxl
import pytest
import torch
import transformers

from evenstep.bases.labels import LabelMap
from evenstep.lib.errors import UserError
from tests.support.encoding import encoded, saved
from tests.support.jobs import make_model, write_rows

MOODS = ["NEGATIVE", "NEUTRAL", "POSITIVE"]
AS_CLASSES = ("--problem_type", "single_label_classification")


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    """Another party's classifier."""
    model, tokenizer = make_model("bert")
    model.config.id2label = dict(enumerate(MOODS))
    return saved(tmp_path_factory.mktemp("moods"), model, tokenizer)


@pytest.fixture
def labelled(moods, tmp_path):
    def encode(cells, *flags, header="label", model=moods, **how):
        (tmp_path / "rows.csv").write_text(f"text,{header}\n" + "".join(f"sun,{cell}\n" for cell in cells))
        return encoded("text-classification", model, tmp_path / "rows.csv", *flags, **how)

    return encode


@pytest.fixture
def numbered(moods, tmp_path):
    def encode(names, numbers, *flags, **how):
        rows = datasets.Dataset.from_dict({"text": ["sun"] * len(numbers), "label": numbers})
        rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(tmp_path / "rows.parquet")
        return encoded("text-classification", moods, tmp_path / "rows.parquet", *flags, **how)

    return encode


def kept_rows(result, folder):
    """For each class, the row of the model's head that it starts from."""
    old = transformers.AutoModelForSequenceClassification.from_pretrained(folder).classifier.weight
    new = result.model().classifier.weight
    return [next((i for i, row in enumerate(old) if torch.equal(row, one)), None) for one in new]


def test_names_match_in_any_case_and_whole_numbers_are_indices_unless_the_names_are_numbers():
    assert list(map(LabelMap(["NEG", "POS"]).find, (1, "NEG", "pos", 2))) == [1, 0, 1, None]
    assert list(map(LabelMap(["1", "2", "3"]).find, (1, 3, 0))) == [0, 2, None]
    assert list(map(LabelMap(["ab", "AB"]).find, ("ab", "AB", "Ab"))) == [0, 1, None]


@pytest.mark.parametrize("script", ["train", "eval"])
def test_a_data_sets_classes_match_by_name_and_not_by_number(numbered, script):
    result = numbered(["positive", "neutral", "negative"], [0, 2], script=script)
    assert result.classes == [["POSITIVE"], ["NEGATIVE"]] and not result.warnings


def test_classes_that_match_no_name_are_never_matched_by_number(numbered, moods):
    trained = numbered(["neg", "neu", "pos"], [0, 2])
    assert trained.task.state["labels"] == ["neg", "neu", "pos"] and kept_rows(trained, moods) == [None] * 3
    with pytest.raises(UserError, match="line 1: the label `pos` is none of the model's.*--labels"):
        numbered(["pos", "neu", "neg"], [0, 2], script="eval")
    renamed = numbered(["pos", "neu", "neg"], [0, 2], "--labels", "neg", "neu", "pos", script="eval")
    assert [data["label"] for data in renamed.split.examples.data] == [2, 0]
    assert kept_rows(renamed, moods) == [0, 1, 2]
    with pytest.raises(UserError, match="line 1: the label `a` was not seen"):
        numbered(list("abcd"), [0], script="eval")


@pytest.mark.parametrize(
    ("cells", "flags", "names", "rows"),
    [
        ([0, 1, 2], [], MOODS, [0, 1, 2]),
        ([0, 1], [], ["0", "1"], [None, None]),
        (["positive", "negative"], [], MOODS, [0, 1, 2]),
        (["positive"], ["--labels", "positive", "neutral", "negative"], None, [2, 1, 0]),
        (["positive", "angry"], [], ["angry", "positive"], [None, 2]),
        ([0, 1], ["--labels", "low", "mid", "high"], None, [0, 1, 2]),
    ],
    ids=["all numbers", "some numbers", "some names", "reordered", "a new name", "renamed"],
)
def test_a_heads_rows_follow_their_names(labelled, moods, cells, flags, names, rows):
    result = labelled(cells, *flags)
    assert list(result.model().config.id2label.values()) == (names or flags[1:])
    assert kept_rows(result, moods) == rows


def test_some_numbers_index_a_model_of_our_own(labelled, moods, tmp_path):
    ours = saved(tmp_path / "ours", transformers.AutoConfig.from_pretrained(moods), make_model("bert")[1])
    (ours / "evenstep.json").write_text('{"format": 1}')
    assert labelled([0, 1], model=ours).classes == [["NEGATIVE"], ["NEUTRAL"]]


@pytest.mark.parametrize(
    ("header", "cells", "is_label"),
    [
        ("priority", [1, 2, 0, 1], False),
        ("created", ["2026-12-01", "2026-12-02"] * 2, False),
        ("mood", ["positive", "negative"] * 2, True),
        ("label", [1, 2, 0, 1], True),
    ],
)
def test_eval_takes_no_spare_column_for_the_label(labelled, header, cells, is_label):
    assert ("label" in labelled(cells, header=header, script="eval").split.rows[0]) == is_label


@pytest.mark.parametrize("flags", [[], ["--labels", "4.0", "4.1", "4.10"]])
def test_classes_keep_their_spelling(labelled, flags):
    result = labelled(["4.1", "4.10", "4.0"], *AS_CLASSES, *flags)
    assert result.classes == [["4.1"], ["4.10"], ["4.0"]] and not result.warnings


@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("TRUE", "FALSE"), ("yes", "no"), (1, 0)])
def test_booleans_in_several_columns_are_flags(labelled, yes, no):
    result = labelled([f"{yes},{no}", f"{no},{no}"], "--label_column", "late,torn", header="late,torn")
    assert result.task.state["labels"] == ["late", "torn"] and result.classes == [["late"], []]


def test_flags_match_a_trained_head_by_column_name_or_by_place(labelled, moods, tmp_path):
    config = transformers.AutoConfig.from_pretrained(moods, problem_type="multi_label_classification")
    model, columns = saved(tmp_path / "model", config, make_model("bert")[1]), "positive,negative,neutral"
    scored = labelled(["1,0,0"], "--label_column", columns, header=columns, model=model, script="eval")
    assert scored.classes == [["POSITIVE"]]
    assert labelled(["[0 0 1]"], model=model).classes == [["POSITIVE"]]


@pytest.mark.parametrize("cells", [["[1 0 1]", "[0 1 0]"], ["[1. 0. 1.]", "[0. 1. 0.]"]])
def test_numpys_rows_are_flags(labelled, cells):
    assert labelled(cells).classes == [[0, 2], [1]]


def test_ignored_labels_are_left_out(labelled):
    assert labelled([1, "NA", 5, -1], "--ignore_labels", "-1", "NA").classes == [[1], [5]]


def test_excels_errors_are_empty_cells(moods, tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["sun", "a"], ["#NAME?", "a"], ["rain", "#N/A"], ["hill", "b"]):
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    result = encoded("text-classification", moods, tmp_path / "rows.xlsx")
    assert result.classes == [["a"], ["b"]] and "left out 2 row(s)" in result.warnings


def test_fasttexts_lines_are_labelled_rows(moods, tmp_path):
    (tmp_path / "rows.txt").write_text("__label__bad sun, rain\n__label__bad __label__box hill, road\n")
    result = encoded("text-classification", moods, tmp_path / "rows.txt")
    assert [row["text"] for row in result.split.rows] == ["sun, rain", "hill, road"]
    assert result.classes == [["bad"], ["bad", "box"]]


def test_outer_spaces_and_full_width_digits_make_no_other_label(labelled, moods, tmp_path):
    rows = [{"text": "sun", "label": label} for label in (" good", "good ", "bad")]
    result = encoded("text-classification", moods, write_rows(tmp_path / "rows.jsonl", rows))
    assert result.task.class_names == ["bad", "good"] and result.classes == [["good"], ["good"], ["bad"]]
    assert [data["label"] for data in labelled(["\uff14\uff0e\uff15", "2"]).split.examples.data] == [
        [4.5],
        [2],
    ]
