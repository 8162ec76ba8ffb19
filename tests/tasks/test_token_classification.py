import pytest
from seqeval.metrics import f1_score

from evenstep.tasks.token_classification import as_iob2
from tests.support.jobs import WORDS, write_rows
from tests.support.launch import train


def test_a_long_sentence_loses_no_word(tiny, tmp_path):
    words = [word + "s" * (index % 3) for index, word in enumerate(WORDS * 3)] + ["\u200b", "sun" + "s" * 30]
    tags = ["I-X", "I-X", "O", "I-Y", "B-Y"] * 10
    data = write_rows(
        tmp_path / "rows.jsonl", [{"tokens": words, "tags": tags}, {"tokens": ["sun"], "tags": ["O"]}]
    )
    flags = [*tiny.job("token-classification"), "--train_data", data, "--eval_data", data, "--max_length", 9]
    run = train(tmp_path / "run", *flags, processes=2).ok()
    assert [len(line["prediction"]) for line in run.predictions] == [50, 1] and run.metrics["targets"] == 51
    assert run.metrics["f1"] == pytest.approx(
        f1_score([tags, ["O"]], [line["prediction"] for line in run.predictions])
    )


def test_iob1_becomes_iob2():
    assert as_iob2(["I-A", "I-A", "B-A", "I-B", "O", "I-B", "NN"]) == [
        "B-A",
        "I-A",
        "B-A",
        "B-B",
        "O",
        "B-B",
        "NN",
    ]
