import random

import pytest
import torch
import transformers

from evenstep.bases import documents
from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task
from evenstep.lib.errors import UserError
from tests.support.encoding import byte_tokenizer, encoded, saved, scripted_llama
from tests.support.jobs import WORDS, make_tokenizer, write_rows
from tests.support.launch import evaluate
from tests.support.zoo import tiny_model


def test_a_long_document_loses_no_target(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": " ".join(WORDS)}, {"text": "sun"}])
    run = evaluate(
        tmp_path / "out", "--model", tiny.model("gpt2"), "--eval_data", rows, "--max_length", 6, processes=2
    ).ok()
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("gpt2"))
    ids = torch.tensor([[*range(7, 23), 1]])
    windows = [ids[:, start : start + 6] for start in (0, 5, 10, 15)]
    total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    assert (run.metrics["targets"], len(run.predictions)) == (17, 2)
    assert run.predictions[0]["loss"] == pytest.approx(total / 16, rel=1e-5)


@pytest.mark.parametrize("model", ["gpt2", "google/bert_uncased_L-2_H-128_A-2", "in Python"])
def test_texts_get_the_tokens_of_the_tokenizers_own_call(tiny, model):
    task = make_task(read_config("train", map(str, tiny.job("language-model"))))
    if model != "gpt2":
        load = transformers.AutoTokenizer.from_pretrained
        task.tokenizer = load(model) if "/" in model else transformers.ByT5Tokenizer()
    texts = ["sun rain hill road boat tree bird", ("sun rain </s>", "hill road boat tree"), "[SEP] é", " "]
    for limit in (6, None, 8):
        task.tokenizer(["sun", "sun rain"], padding=True)  # which leaves its settings in the backend
        ours = task.tokenize_texts(texts, limit)
        assert ours == task.tokenizer(
            texts, truncation=bool(limit), max_length=limit, return_attention_mask=False
        )


def test_blocks_of_the_joined_corpus_are_the_rows(tiny):
    task = make_task(read_config("train", map(str, [*tiny.job("causal-lm"), "--block_size", 4])))
    blocks = task.regroup([{"text": "sun rain"}, {"text": "hill road boat tree bird lamp"}])
    assert [block["input_ids"] for block in blocks] == [[7, 8, 1, 9], [10, 11, 12, 13], [14, 1]]


@pytest.mark.parametrize("single", ["<s> $A", "<s> $A </s>"])
def test_special_tokens_come_once(tmp_path, single):
    tokenizer = byte_tokenizer(single)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "<s>a b</s>"}, {"text": "a b"}])
    shown = encoded("causal-lm", saved(tmp_path, tokenizer, scripted_llama(tokenizer, {})), rows).shown
    assert shown == ["<s>[[a b</s>]]"] * 2


VERSES = "The kettle hums,\n  the window steams.\n\n\nA second verse\n"


@pytest.fixture
def joined(tmp_path):
    """The text of all blocks."""
    tokenizer = byte_tokenizer("<s> $A", words=["ĊĊ"])
    model = saved(tmp_path / "model", tokenizer, scripted_llama(tokenizer, {}))

    def joined(data, *flags):
        rows = encoded("causal-lm", model, data, "--block_size", 8, *flags).split.rows
        return tokenizer.decode([token for row in rows for token in row["input_ids"]])

    return joined


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_with_blocks_a_text_file_is_one_document(joined, tmp_path, end):
    for name, text in {"a.txt": VERSES, "b.txt": "No last break"}.items():
        (tmp_path / name).write_text(text, newline=end)
    assert joined(tmp_path / "*.txt") == f"<s>{VERSES}</s><s>No last break</s>"
    assert joined(tmp_path / "a.txt") == joined(write_rows(tmp_path / "a.jsonl", [{"text": VERSES}]))
    lines = joined(tmp_path / "a.txt", "--keep_linebreaks", "false")
    assert lines == "".join(f"<s>{line}</s>" for line in VERSES.splitlines() if line)


def test_a_streamed_text_file_keeps_its_lines_too(tmp_path):
    tokenizer = byte_tokenizer()
    model = saved(tmp_path / "model", tokenizer, scripted_llama(tokenizer, {}))
    (tmp_path / "a.txt").write_text(VERSES * 5)
    flags = ["--block_size", 500, "--streaming", "--shuffle_rows", 7]
    batches = encoded("causal-lm", model, tmp_path / "a.txt", *flags).split.stream.global_batches(None)
    texts = [tokenizer.decode(data["input_ids"]) for batch in batches for data in batch.examples.data]
    assert "".join(texts) == VERSES * 5 + "</s>"


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_text_has_the_same_tokens_in_parts_as_whole(monkeypatch, model):
    monkeypatch.setattr(documents, "PART", 300)
    monkeypatch.setattr(documents, "MARGIN", 50)
    tokenizer, pieces = transformers.AutoTokenizer.from_pretrained(model), [*WORDS, *" \n.é😀", "   ", "\n\n"]
    rng = random.Random(0)
    lines = ["".join(rng.choices(pieces, k=5)) + " " for _ in range(500)]
    parts = list(documents.tokens_in_parts(tokenizer, lines))
    assert len(parts) > 20 and sum(parts, []) == tokenizer.encode("".join(lines), add_special_tokens=False)


@pytest.mark.parametrize(("kind", "settings"), [("xlnet", {}), ("bert", {}), ("xlm", {"causal": False})])
def test_a_model_that_sees_its_targets_is_refused(tiny, tmp_path, kind, settings):
    model = saved(tmp_path, tiny_model("causal-lm", kind, **settings), make_tokenizer())
    with pytest.raises(UserError, match="not a causal language model"):
        encoded("causal-lm", model, tiny.data("causal-lm", 3)).model()
