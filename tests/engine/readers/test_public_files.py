"""Public data sets as they were published, and made-up files as people save them."""

from pathlib import Path

import pytest

from evenstep.lib.errors import UserError
from evenstep.lib.readers.reading import read_rows
from evenstep.lib.readers.source import Source
from tests.support.jobs import layouts_of

SHARED = Path(__file__).parents[3].parent / "shared"
POSITIONS = {"text_column": "0", "label_column": "1"}

pytestmark = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="there are no files in ../shared")


def read(name, layouts="text-classification", targets=None, **chosen):
    source = Source(str(SHARED / name), targets=targets and str(SHARED / targets), chosen=chosen)
    return [
        tuple(value for key, value in row.items() if key[0] != "_")
        for row in read_rows(source, layouts_of(layouts))
    ]


@pytest.mark.parametrize(
    ("name", "layouts", "count", "width"),
    [
        ("sst2/dev.tsv", "text-classification", 872, 2),
        ("sst2/train_67349.tsv", "text-classification", 67_349, 2),
        ("sst2/train_6920.tsv", "text-classification", 6920, 2),
        ("mrpc/train.tsv", "text-classification", 3668, 3),
        ("mrpc/dev.tsv", "text-classification", 408, 3),
        ("banking77/train.csv", "text-classification", 10_003, 2),
        ("banking77/test.csv", "text-classification", 3080, 2),
        ("uci_sentiment/amazon_cells_labelled.txt", "text-classification", 1000, 2),
        ("wikitext2/test.txt", "language-model", 2891, 1),
        ("wikitext2/first101.jsonl", "language-model", 101, 1),
        ("conll2003/eng.train", "token-classification", 14_041, 2),
        ("conll2003/eng.testa", "token-classification", 3250, 2),
        ("self_instruct/seed_tasks.jsonl", "chat", 175, 3),
    ],
)
def test_row_counts(name, layouts, count, width):
    assert [len(row) for row in read(f"data/{name}", layouts)] == [width] * count


@pytest.mark.parametrize(("split", "count"), [("train", 29_000), ("val", 1014)])
def test_line_aligned_counts(split, count):
    assert len(read(f"data/multi30k/{split}.en.gz", "seq2seq", f"data/multi30k/{split}.de.gz")) == count


@pytest.mark.parametrize(
    "name", ["sst2/dev.tsv", "sst2/train_6920.tsv", "uci_sentiment/amazon_cells_labelled.txt"]
)
def test_positions_choose_the_same_rows(name):
    assert read(f"data/{name}", **POSITIONS) == read(f"data/{name}")


def test_quotes_that_are_text_are_kept():
    lines = (SHARED / "data/mrpc/train.tsv").read_text(encoding="utf-8").split("\n")[1:]
    expected = [tuple(cell.strip() for cell in line.split("\t")[3:]) for line in lines if line]
    assert [row[:2] for row in read("data/mrpc/train.tsv")] == expected


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("excel-semicolons.csv", {}),
        ("excel-unicode.txt", {}),
        ("title-rows.csv", {}),
        ("bare-quotes.tsv", {}),
        ("array.json", {}),
        ("empty-cells.csv", {}),
        ("no-header.tsv", {}),
        ("no-header.tsv", POSITIONS),
        ("nested.jsonl", {"text_column": "review.body"}),
    ],
)
def test_the_same_rows_however_they_were_saved(name, chosen):
    clean = read("inputs/clean.csv")
    assert len(clean) == 6
    assert read(f"inputs/{name}", **chosen) == clean


def test_the_other_made_up_files(caplog):
    assert [label for _, label in read("inputs/decimal-comma.csv")] == [3.5, 1.25, 5]
    assert [len(words) for words, _ in read("inputs/tab-separators.conll", "token-classification")] == [
        2,
        2,
        2,
    ]
    assert len(read("inputs/pairs.en", "seq2seq", "inputs/pairs.de")) == 3
    read("inputs/empty-cells.csv")
    assert "lines 4 and 5" in caplog.text


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("ragged.csv", None, "line 5: 3 cell"),
        ("two-candidates.csv", None, "`before` and `after`.*--text_column"),
        ("header-only.csv", None, "no rows"),
        ("pairs.en", "inputs/short.de", "has 3 lines but .* has 2"),
    ],
)
def test_refusals(name, targets, message):
    with pytest.raises(UserError, match=message):
        read(f"inputs/{name}", targets=targets)
