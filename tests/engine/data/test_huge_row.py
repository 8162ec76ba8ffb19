"""One row of 24 million characters is trained on or refused, within 2 GB."""

import pytest

from tests.support import faults
from tests.support.jobs import WORDS, write_rows
from tests.support.launch import train

ROWS = {
    "text-classification": lambda text: {"text": text, "label": text[:3]},
    "causal-lm": lambda text: {"text": text},
    "seq2seq": lambda text: {"source": text, "target": "sun"},
    "chat": lambda text: {"prompt": text, "completion": "sun"},
    "token-classification": lambda text: {"tokens": text.split(), "tags": ["O"] * len(text.split())},
}


@pytest.mark.parametrize("task", ROWS)
def test_a_huge_row(tiny, tmp_path, task):
    huge = (" ".join(WORDS) * 300_000)[:24_000_000]
    data = write_rows(tmp_path / "rows.jsonl", map(ROWS[task], ["rain", huge]))
    job = [*tiny.job(task)[:4], "--train_data", data, "--eval_share", 0, "--report_to", "none"]
    run = train(tmp_path / "run", *job, "--max_steps", 1, hooks=[faults.cap_memory(2 * 10**9)])
    if task in ("chat", "token-classification"):
        run.refused(f"{data}, line 2", "Split it")
    else:
        assert run.ok().steps[0]["tokens"] > 50
