"""What a label column holds is decided once. A messy file gives the clean file's labels, or is refused."""

import csv
import random
import shlex

import openpyxl
import pytest

from evenstep.lib.errors import UserError
from tests.support.encoding import encoded
from tests.support.jobs import write_rows

CLASSES = "--problem_type single_label_classification"
NUMBERS = "--problem_type regression"


def write_table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture
def read(tiny):
    return lambda path, flags="": encoded(
        "text-classification", tiny.model("bert"), path, *shlex.split(flags)
    )


@pytest.fixture
def column(read, tmp_path):
    """Reads a table with these cells. Several columns are named as `a,b`, and their cells are tuples."""

    def column(cells, flags="", name="label"):
        rows = [[f"row {n}", *(cell if isinstance(cell, tuple) else [cell])] for n, cell in enumerate(cells)]
        path = write_table(tmp_path / "rows.csv", ["text", *name.split(",")], rows)
        return read(path, f"{flags} --label_column {name}")

    return column


def labels(result):
    return [row["label"] for row in result.split.rows]


@pytest.mark.parametrize(
    "other",
    [
        *("Very good", "VERY GOOD", "very  good", "very\xa0good", "very good\u200b", "\ufeffvery good"),
        *("very good.", "very_good", "ｖｅｒｙ　ｇｏｏｄ", "ve\xadry good", " very good\t"),
    ],
)
def test_spellings_are_one_class_named_by_the_commonest(column, other):
    result = column([other, "bad", "very good", "very good"])
    assert result.task.class_names == ["bad", "very good"] and not result.warnings
    assert labels(result) == ["very good", "bad", "very good", "very good"]


@pytest.mark.parametrize(
    "names",
    [["C", "C#", "C++"], ["A", "A+", "A-"], ["cote", "côte"], ["1.1.2", "1.12", "11.2"], ["07", "7a"]],
)
def test_classes_that_only_look_alike_stay_apart(column, names):
    assert labels(column(names * 2)) == names * 2


def test_listed_labels_keep_spellings_apart(column):
    assert column(["us", "US", "us"], "--labels US us").classes == [["us"], ["US"], ["us"]]


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        (["1", "1.0", "0", "2.00"], "", [1, 1, 0, 2]),
        (["1,0", "0", "１"], "", [1, 0, 1]),
        (["250.0", "250.00", "V45.1", "401"], "", ["250.0", "250.00", "V45.1", "401"]),
        (["250.0", "250.00", "008.45"], "", ["250.0", "250.00", "008.45"]),
        (["250.0", "250.00", "428.1"], CLASSES, ["250.0", "250.00", "428.1"]),
        (["4,27", "3,81", "12,5"], "", [4.27, 3.81, 12.5]),
        (["1", "1,5", "2", "2,5", "5"], "", [1.0, 1.5, 2.0, 2.5, 5.0]),
        (["1.234,5", "17", "2.000"], "", [1234.5, 17.0, 2000.0]),
        (["1,234.5", "17", "2,000"], "", [1234.5, 17.0, 2000.0]),
        (["$199.50", "$1,249.00", "$7"], "", [199.5, 1249.0, 7.0]),
        (["19,99 €", "5 €"], "", [19.99, 5.0]),
        (["12.5%", "80%"], "", [12.5, 80.0]),
        (["0", "4,27", "27", "4"], "--label_separator ,", [[0], [4, 27], [27], [4]]),
        (["a|b", "", "B"], "--label_separator |", [["a", "b"], [], ["b"]]),
        (["-1", "0", "1"], "", [-1, 0, 1]),
        (["1", "2", "3+", "X", "2"], "", ["1", "2", "3+", "X", "2"]),
        (["1 star", "2 stars"], "", ["1 star", "2 stars"]),
        (["Sci/Tech", "World"], "", ["Sci/Tech", "World"]),
        (["EU", "NA"], "--labels EU NA", ["EU", "NA"]),
        (["a", "n/a", "b", "N/A"], "--ignore_labels N/A", ["a", "b"]),
    ],
)
def test_a_column_is_typed_as_a_whole(column, cells, flags, expected):
    found = labels(column(cells, flags))
    assert found == expected and list(map(type, found)) == list(map(type, expected))


def test_the_last_cell_can_decide_what_the_first_one_means(column):
    cells = ["250.0", "250.00"] * 600 + ["V45.1"]
    assert column(cells).task.class_names == ["250.0", "250.00", "V45.1"]


@pytest.mark.parametrize(
    "error", ["#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#WERT!", "#NV", "Err:502"]
)
@pytest.mark.parametrize("clean", [["a", "b"], [0, 1], [0.5, 2.25]])
def test_a_spreadsheets_error_is_a_missing_label(column, clean, error):
    result = column([clean[0], error, clean[1]])
    assert labels(result) == clean and "left out 1 row(s)" in result.warnings


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *[(["a", "b", odd], "line 4.*--ignore_labels") for odd in ("NA", "n/a", "null", "-", "?", "nan", -1)],
        ([0, 1, 2, -1], "line 5.*--ignore_labels -1"),
        ([1, 3, 5, "NA"], "line 5.*--ignore_labels NA"),
        *[([0, 1, 1, 0, odd], "line 6.*text among numbers") for odd in ("unsure", "about 1", "1?", "1 star")],
        ([0.5, "pending", 2], "line 3.*--ignore_labels pending"),
        (["a", "b", "a|b"], r"line 4.*--label_separator '\|'"),
        (["late", "broken", "late;broken"], "line 4.*--label_separator ';'"),
        (["late", "broken", "late, broken"], "line 4.*--label_separator ,"),
        (["0", "2", "0,1", "3", "2,3", "1"], "line 4.*--label_separator ,"),
        (["0", "2", "0,1", "0,1,3", "1"], "--label_separator ,"),
        (["4", "27", "4,27"], "line 4.*--label_separator ,"),
        (["250.0", "250.00", "428.1"] * 2, "line 3.*two codes or one number"),
        (["1,234", "17"], "1.234 or 1234"),
        (["$5.50", "€4.25"], "several units"),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_flag_that_settles_it(column, cells, message):
    with pytest.raises(UserError, match=f"rows.csv.*{message}"):
        column(cells)


@pytest.mark.parametrize("cells", [[199, 249, 299] * 3, ["$199", "$249"] * 3, [1999, 2004, 2021] * 3])
def test_whole_amounts_are_not_taken_for_classes(column, cells):
    with pytest.raises(UserError, match=f"{NUMBERS} or {CLASSES}"):
        column(cells, name="price")
    assert column(cells, NUMBERS, name="price").task.classes.problem == "regression"
    assert len(column(cells, CLASSES, name="price").task.class_names) == len(set(cells))


@pytest.mark.parametrize(
    ("name", "cells"), [("stars", [1, 3, 5]), ("code", range(30)), ("class_id", [17, 230])]
)
def test_the_usual_numbered_classes_need_no_flag(column, name, cells):
    assert column([*cells] * 2, name=name).task.class_names == list(map(str, cells))


def test_a_class_for_each_row_is_refused(column):
    with pytest.raises(UserError, match="30 rows have 30 different labels.*--label_column"):
        column([f"order {number}" for number in range(30)])


@pytest.mark.parametrize("summary", [("Total", 9), ("Average", 0.55), ("Grand total:", 9), ("Summe", "9,0")])
def test_a_summary_row_is_refused(read, tmp_path, summary):
    rows = [(f"row {number}", number % 2) for number in range(18)]
    with pytest.raises(UserError, match="line 20.*summary"):
        read(write_table(tmp_path / "rows.csv", ["text", "label"], [*rows, summary]))


@pytest.mark.parametrize("last", [("Total rubbish", 0), ("Average", "bad")])
def test_a_last_row_that_only_resembles_a_summary_is_kept(read, tmp_path, last):
    rows = [("Lovely", 1 if last[1] == 0 else "good"), last]
    assert len(read(write_table(tmp_path / "rows.csv", ["text", "label"], rows)).split.rows) == 2


@pytest.mark.parametrize("yes", ["1", "1.0", "1e0", "x", "Yes", "TRUE"])
def test_a_blank_flag_is_no(column, yes):
    result = column([(yes, ""), ("", yes), ("", ""), (yes, yes)], name="late,torn")
    assert result.classes == [["late"], ["torn"], [], ["late", "torn"]] and not result.warnings


def test_flags_that_may_mean_two_things_are_refused(column):
    with pytest.raises(UserError, match="line 3.*`torn` is blank"):
        column([(1, 0), (1, "")], name="late,torn")
    with pytest.raises(UserError, match="Write flags as 1 and 0"):
        column([("WAHR", "FALSCH")], name="late,torn")


def write_sheet(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_label_stands_in_each_of_its_rows(read, tmp_path):
    rows = [["label", "text"], ["a", "sun"], [None, "rain"], [None, "hill"], ["b", "road"], [None, "boat"]]
    result = read(write_sheet(tmp_path / "rows.xlsx", [*rows, [None, "tree"]], ["A2:A4", "A5:A6"]))
    assert labels(result) == list("aaabb") and "on row 7" in result.warnings


def test_a_formula_without_its_result_is_refused_unless_its_column_is_unused(read, tmp_path):
    rows = [["text", "label", "size"], ["sun", "a", "=LEN(A2)"], ["rain", "b", "=LEN(A3)"]]
    assert labels(read(write_sheet(tmp_path / "rows.xlsx", rows))) == ["a", "b"]
    with pytest.raises(UserError, match="row 4, column `label`.*formula"):
        read(write_sheet(tmp_path / "rows.xlsx", [*rows, ["hill", "=B2"]]))


def test_the_files_of_a_folder_are_one_column(read, tmp_path):
    write_table(tmp_path / "a.csv", ["text", "label"], [("sun", "Good"), ("rain", "bad")])
    write_table(tmp_path / "b.csv", ["text", "label"], [("hill", "good"), ("road", "good")])
    assert labels(read(tmp_path)) == ["good", "bad", "good", "good"]


def test_the_order_of_rows_and_the_format_change_no_label(read, column, tmp_path):
    cells = ["Good", "good", "good", "BAD", "bad", "bad", "#N/A"]
    for seed in range(5):
        random.Random(seed).shuffle(cells)
        rows = [{"text": "sun", "label": cell} for cell in cells]
        expected = [cell.lower() for cell in cells if cell != "#N/A"]
        assert labels(column(cells)) == labels(read(write_rows(tmp_path / "rows.jsonl", rows))) == expected
