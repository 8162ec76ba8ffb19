import pytest
import torch
import transformers

from evenstep.flags import read_config
from evenstep.tasks import make_task
from tests.support.encoding import byte_tokenizer, encoded, saved, scripted_llama
from tests.support.jobs import WORDS, write_rows
from tests.support.launch import evaluate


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
