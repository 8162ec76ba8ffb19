import pytest
import transformers
from seqeval.metrics import f1_score

from evenstep.lib.errors import UserError
from evenstep.tasks.token_classification import as_iob2
from tests.support.encoding import byte_tokenizer, encoded, saved
from tests.support.jobs import EXACT, SHAPE, WORDS, write_rows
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


@pytest.fixture(scope="module")
def tagging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagging")
    tokenizer = byte_tokenizer("<s> $A </s>", ["Ġrow", "Ġto", "ed", "we"], pad_token="</s>")
    saved(folder, tokenizer, transformers.BertConfig(vocab_size=len(tokenizer), **SHAPE))
    return lambda *rows, **how: encoded(
        "token-classification", folder, write_rows(folder / "rows.jsonl", rows), **how
    )


def test_words_are_tokenized_as_their_sentence_is(tagging):
    result = tagging({"tokens": ["we", "rowed", "to", "X"], "tags": ["O", "B-A", "O", "B-A"]})
    assert result.split.examples.data[0]["input_ids"] == result.task.tokenizer("we rowed to X")["input_ids"]
    assert result.shown[0].endswith("we[[O]] Ġrow[[B-A]] ed Ġto[[O]] Ġ[[B-A]] X </s>")


@pytest.mark.parametrize("span", [[3, 11, "A"], {"start": 3, "end": 11, "label": "A"}])
def test_spans_become_tags(tagging, span):
    result = tagging({"text": "we rowed to, 東京", "label": [span]}, {"text": "we", "label": []})
    assert [row["text"] for row in result.split.rows] == [["we", "rowed", "to", ",", "東", "京"], ["we"]]
    assert result.classes == [["O", "B-A", "I-A", "O", "O", "O"], ["O"]]
    assert "Ġto[[I-A]] ,[[O]]" in result.shown[0]
    assert tagging({"text": "we rowed."}, script="eval").split.rows[0]["text"] == ["we", "rowed", "."]


@pytest.mark.parametrize("spans", [[[0, 5, "A"], [3, 8, "B"]], [[3, 9, "A"]], [[5, 3, "A"]]])
def test_spans_that_give_no_tags_are_refused(tagging, spans):
    with pytest.raises(UserError, match="row 1.*overlap, or reach past"):
        tagging({"text": "we rowed", "label": spans})


def test_minus_100_is_no_target_and_numbers_give_no_entity_score(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"tokens": WORDS[:4], "tags": [-100, 0, 1, 2]}])
    flags = [*tiny.job("token-classification"), "--train_data", data, "--eval_data", data, "--max_steps", 1]
    run = train(tmp_path / "run", *flags, *EXACT).ok()
    (line,) = run.predictions
    assert run.metrics["targets"] == 3 and line["label"][0] is None and len(line["prediction"]) == 4
    assert run.metrics["accuracy"] == sum(a == b for a, b in zip(line["label"], line["prediction"])) / 3
    assert "f1" not in run.metrics and "--labels" in run.output


def test_a_word_inside_anothers_token_adds_nothing_to_the_text(tagging):
    result = tagging({"text": "we row to", "label": [[3, 5, "A"]]})
    (row,), (data,) = result.split.rows, result.split.examples.data
    assert data["input_ids"] == result.task.tokenizer("we row to")["input_ids"]
    assert row["text"] == ["we", "ro", "w", "to"]
    assert result.task.decode(row, [data["labels"]])["prediction"] == ["O", "B-A", "I-A", "O"]
