import pytest

from evenstep.flags import read_config
from evenstep.tasks import make_task
from tests.support.jobs import write_rows
from tests.support.launch import train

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
    task = make_task(read_config("train", map(str, tiny.job("chat"))))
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
