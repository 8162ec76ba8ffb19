"""Predictions that join to their rows, and a model that loads."""

import csv
import json
import re

import openpyxl
import pytest
import torch

from evenstep.engine.run_folder.predictions import as_cell
from tests.support.checkout import loaded_by_card
from tests.support.jobs import BUILT_IN, EXACT, JOBS, assert_same_predictions, write_rows
from tests.support.launch import evaluate, train

HEADER = ["id", "text", "=note", "prediction"]
ROWS = [
    ["007", "sun rain", 'Zoë, "née" Müller', "old"],
    ["008", "", "no text", "old"],
    ["1e3", "=SUM(A1:A9) road", "-3", ""],
    ["010", "crème brûlée\nhill", "@home", "old"],
    ["011", "+1 boat", "-- 東京", "old"],
]
ESCAPED = {"=note", "=SUM(A1:A9) road", "@home", "+1 boat", "-- 東京"}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *tiny.job("classifier"), "--learning_rate", 0.01).ok()


@pytest.fixture(scope="module")
def without_the_gap(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    data = write_rows(folder / "rows.jsonl", [{"text": row[1]} for row in ROWS if row[1]])
    return evaluate(folder / "out", "--model", run.folder, "--eval_data", data).ok().predictions


def write_table(path):
    if path.suffix == ".jsonl":
        return write_rows(path, [dict(zip(HEADER, row)) for row in ROWS])
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (HEADER, *ROWS):
            book.active.append(row)
            for cell in book.active[book.active.max_row]:
                cell.data_type = "s"
        book.save(path)
        return path
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([HEADER, *ROWS])
    return path


def read_csv(result):
    content = (result.ok().folder / "predictions.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(content.decode("utf-8-sig").splitlines(keepends=True)))


@pytest.mark.parametrize(("suffix", "processes"), [("csv", 2), ("tsv", 1), ("xlsx", 1), ("jsonl", 1)])
def test_a_table_comes_back_row_for_row(run, without_the_gap, tmp_path, suffix, processes):
    flags = [
        "--model",
        run.folder,
        "--eval_data",
        write_table(tmp_path / f"rows.{suffix}"),
        "--text_column",
        "text",
    ]
    result = evaluate(tmp_path / "out", *flags, processes=processes)
    header, *rows = read_csv(result)
    assert header == ["id", "text", "'=note", "input_prediction", "prediction", "probability"]
    assert [row[:4] for row in rows] == [["'" * (cell in ESCAPED) + cell for cell in row] for row in ROWS]
    assert [line["index"] for line in result.predictions] == [0, 1, 2, 3, 4]
    assert rows.pop(1)[4:] == ["", ""] and result.predictions[1]["prediction"] is None
    for row, expected in zip(rows, without_the_gap, strict=True):
        assert (row[4], float(row[5])) == (
            expected["prediction"],
            pytest.approx(expected["probability"], rel=1e-4),
        )


def test_an_empty_text_keeps_its_place_in_a_table_of_one_column(run, tmp_path):
    (tmp_path / "rows.csv").write_text('text\nsun\n""\n\nrain\n\n')
    result = evaluate(tmp_path / "out", "--model", run.folder, "--eval_data", tmp_path / "rows.csv")
    assert [(row[0], bool(row[1])) for row in read_csv(result)[1:]] == [
        ("sun", True),
        ("", False),
        ("rain", True),
    ]


def test_held_out_rows_come_back_with_their_columns(tiny, tmp_path):
    rows = [
        {"id": f"{n:03}", "text": f"sun {n}", "label": "ab"[n % 2], "more": {"é": [n]}} for n in range(30)
    ]
    flags = [*tiny.job("classifier")[:4], "--train_data", write_rows(tmp_path / "rows.jsonl", rows)]
    run = train(tmp_path / "run", *flags, "--max_steps", 1)
    table, held_out = read_csv(run)[1:], [rows[line["line"] - 1] for line in run.predictions]
    assert len(table) == 3 and [(row[0], json.loads(row[3])) for row in table] == [
        (row["id"], row["more"]) for row in held_out
    ]


def test_the_report_names_a_row_by_its_index_in_the_file(run, tmp_path):
    rows = [{"text": text, "label": "red"} for text in ("", "", "lamp salt")]
    result = evaluate(
        tmp_path / "out", "--model", run.folder, "--eval_data", write_rows(tmp_path / "a.jsonl", rows)
    )
    assert re.search(r'"index">2</td>\s*<td[^/]*lamp salt', (result.ok().folder / "report.html").read_text())


@pytest.mark.parametrize("text", ["=1+1", " =1", "-1+1", "+49 30", "@a", "\t1", "-2\n"])
def test_a_formula_stays_text(text):
    assert as_cell(text) == f"'{text}"


@pytest.mark.parametrize(
    "name",
    [job for job in JOBS if job not in (*BUILT_IN, "lora", "sentence-embedding", "translation-example")],
)
def test_the_cards_code_loads_the_trained_weights(tiny, tmp_path, monkeypatch, name):
    run = train(tmp_path, *tiny.job(name, held=1), *EXACT, "--max_steps", 1).ok()
    names = loaded_by_card(run.folder / "model", monkeypatch)
    loaded = names.get("weights") or names["model"].state_dict()
    assert all(any(torch.equal(saved, one) for one in loaded.values()) for saved in run.weights.values())


def test_an_adapter_loads_by_its_card_and_is_merged_afterwards(tiny, tmp_path, monkeypatch):
    def assert_card_gives_the_runs_predictions():
        answers = loaded_by_card(run.folder / "model", monkeypatch)["predict"]([row["text"] for row in rows])
        assert [(one["label"], one["score"]) for one in answers] == [
            (line["prediction"], pytest.approx(line["probability"], rel=1e-4)) for line in run.predictions
        ]

    rows = [{"text": text, "label": label} for text, label in zip(["sun", "rain hill", "road"], "aba")]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [*tiny.job("text-classification"), *EXACT, "--lora", "--train_data", data, "--eval_data", data]
    run = train(tmp_path / "run", *flags).ok()
    adapter, log = (run.folder / "model/adapter_model.safetensors").read_bytes(), run.log
    assert_card_gives_the_runs_predictions()
    monkeypatch.chdir(tmp_path)

    assert "Merged" in train(run.folder, "--resume", "--merge_lora", processes=2).ok().output
    assert not list(run.folder.glob("model/adapter*")) and run.log == log
    assert (run.folder / "adapter/adapter_model.safetensors").read_bytes() == adapter
    assert_same_predictions(evaluate(tmp_path / "again", "--model", run.folder).ok(), run)
    assert "Merged" not in train(run.folder, "--resume").ok().output
    assert_card_gives_the_runs_predictions()


def test_eval_shows_a_few_answers_of_a_task_that_generates(tiny, tmp_path):
    result = evaluate(tmp_path, *tiny.job("seq2seq")).ok()
    answers = re.findall(r"^> .+\n(.*)", result.output, re.MULTILINE)
    assert len(answers) == 3 and set(answers) <= {line["prediction"] for line in result.predictions}
