"""What each text task takes for its targets, and what it predicts."""

import pytest
import sacrebleu
import torch
import transformers
from seqeval.metrics import f1_score

from evenstep.config import Config
from evenstep.tasks import make_task
from evenstep.tasks.token_classification import as_iob2
from tests.support.jobs import WORDS, write_rows
from tests.support.launch import evaluate, read_lines, train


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


def test_blocks_of_the_joined_corpus_are_the_rows(tiny):
    task = make_task(Config(task="causal-lm", model=str(tiny.model("gpt2")), block_size=4))
    blocks = task.regroup([{"text": "sun rain"}, {"text": "hill road boat tree bird lamp"}])
    assert [block["input_ids"] for block in blocks] == [[7, 8, 1, 9], [10, 11, 12, 13], [14, 1]]


TURNS = [
    ("system", "salt"),
    ("user", "sun rain"),
    ("assistant", "sun"),
    ("user", "hill"),
    ("assistant", "road boat"),
]
MESSAGES = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


@pytest.mark.parametrize(
    ("template", "row", "marked"),
    [
        (
            None,
            MESSAGES,
            "system salt </s> user sun rain </s> assistant[[sun </s>]]user hill </s> assistant[[road boat "
            "</s>]]",
        ),
        (None, {"text": "sun", "label": "rain"}, "user sun </s> assistant[[rain </s>]]"),
        (None, {"text": "sun", "input": "hill", "label": "sun"}, "user sun hill </s> assistant[[sun </s>]]"),
        (
            "{% for m in messages %}{{ m.content }} {% endfor %}",
            {"text": "sun", "label": "sun"},
            "sun[[sun </s>]]",
        ),
    ],
    ids=["messages", "prompt", "instruction", "a template with no end token"],
)
def test_chat_targets_are_the_answers_and_their_end_tokens(tiny, template, row, marked):
    task = make_task(Config(task="chat", model=str(tiny.model("llama"))))
    task.tokenizer.chat_template = template or task.tokenizer.chat_template
    example = task.encode(*task.regroup([dict(row)]))
    assert task.show(example.data) == marked
    assert (task.collate([example.data], 32)["labels"] != -100).sum() == example.targets


def test_rows_whose_targets_were_cut_off_are_counted_and_give_no_nan(tiny, tmp_path):
    rows = [{"prompt": "sun " * length, "completion": "rain"} for length in (1, 20, 2, 30, 1)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [
        *tiny.job("chat"),
        "--train_data",
        data,
        "--eval_data",
        data,
        "--batch_size",
        1,
        "--logging_steps",
        1,
    ]
    run = train(tmp_path / "a", *flags, "--max_length", 10).ok()
    assert "2 of 5 training rows have no target left" in run.output
    assert all(line["loss"] > 0 for line in run.steps) and run.metrics["loss"] > 0
    assert ["loss" in line for line in run.predictions] == [True, False, True, False, True]
    train(tmp_path / "b", *flags, "--max_length", 3).refused("No target is left", "--max_length")


@pytest.mark.parametrize(("task", "beams"), [("seq2seq", 1), ("seq2seq", 3), ("chat", 1)])
def test_generation_matches_one_row_at_a_time(tiny, tmp_path, task, beams):
    flags = [
        *tiny.job(task),
        "--num_beams",
        beams,
        "--prefix",
        "salt ",
        "--max_steps",
        60,
        "--learning_rate",
        0.02,
    ]
    flags += ["--train_data", tiny.data(task, 7, 1), "--dropout", 0]  # so that it has something to say
    run = train(tmp_path, *flags, "--metrics", "bleu", "chrf", processes=2).ok()
    auto = transformers.AutoModelForCausalLM if task == "chat" else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "model"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    texts, cut_off = [], 0
    for row in read_lines(tiny.data(task, 7, 1)):
        if task == "chat":
            prompt = tokenizer.apply_chat_template(
                row["messages"][:-1], tokenize=False, add_generation_prompt=True
            )
        ids = torch.tensor([tokenizer(prompt if task == "chat" else "salt " + row["source"])["input_ids"]])
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, num_beams=beams)[0]
        new = new[ids.shape[1] if task == "chat" else 1 :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
        cut_off += len(new) == 6
    assert [line["prediction"] for line in run.predictions] == texts and any(texts)
    references = [[line["label"] for line in run.predictions]]
    assert run.metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    assert run.metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert run.metrics["hit_length_limit"] == cut_off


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
