import pytest

from evenstep.config import Config
from evenstep.engine.data.sources import make_source
from evenstep.engine.data.stream import Stream
from evenstep.engine.model.building import make_task
from tests.support import faults
from tests.support.jobs import (
    EXACT,
    WORDS,
    assert_identical_weights,
    assert_same_run,
    line_job,
    own_task,
    write_rows,
)
from tests.support.launch import read_lines, train

STREAMING = ("--streaming", "--shuffle_rows", 7, "--batch_size", 4, "--logging_steps", 1)


@pytest.mark.parametrize(("rows", "processes"), [(23, 2), (23, 3), (5, 3)])
def test_any_process_count_gives_the_same_run_and_ends_with_the_stream(tiny, tmp_path, rows, processes):
    flags = [*tiny.job("language-model", rows), *EXACT, *STREAMING]
    alone = train(tmp_path / "alone", *flags).ok()
    assert_same_run(train(tmp_path / "several", *flags, processes=processes), alone)
    assert sum(line["examples"] for line in alone.steps) == rows
    words = sum(len(row["text"].split()) for row in read_lines(tiny.data("causal-lm", rows)))
    assert sum(line["targets"] for line in alone.steps) == words


@pytest.mark.parametrize("processes", [1, 3])
def test_a_resume_loses_no_shuffled_row(tiny, tmp_path, processes):
    data = [
        "--task",
        own_task("Classifier"),
        "--train_data",
        tiny.data("text-classification", 23),
        "--model",
        tiny.model("bert"),
    ]
    flags = [*data, *STREAMING, "--num_train_epochs", 2, "--learning_rate", 0.01, "--resume"]
    for step in (1, 4, 6, 9):
        assert (
            train(tmp_path / "run", *flags, processes=processes, hooks=[faults.signal_in_step(step)]).status
            == 143
        )
    run = train(tmp_path / "run", *flags, processes=processes)
    assert_identical_weights(run, train(tmp_path / "whole", *flags, processes=processes).ok())
    assert sum(line["examples"] for line in run.steps) == 2 * (23 - run.metrics["examples"])


def test_a_position_leads_on_without_reading_from_the_start(tiny, tmp_path):
    rows = [{"text": " ".join(WORDS[(n >> shift) % 16] for shift in (0, 4, 8))} for n in range(4000)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    config = Config(
        task=own_task("LanguageModel"),
        model=str(tiny.model("gpt2")),
        train_data=str(data),
        streaming=True,
        shuffle_rows=500,
        batch_size=70,
    )
    task = make_task(config)
    stream = Stream(task, task.config, make_source(task, task.config, "train"))
    batches = list(stream.global_batches(None))
    seen = [tuple(example["input_ids"]) for batch in batches for example in batch.examples.data]
    assert len(seen) == len(set(seen)) == 4000
    assert batches[0].ids.tolist() != sorted(batches[0].ids)

    lines = data.read_text().splitlines(keepends=True)
    lines[2000] = "?" * (len(lines[2000]) - 1) + "\n"  # reading this again would fail
    data.write_text("".join(lines))
    rest = stream.global_batches(batches[45].position)
    assert [batch.examples.data for batch in rest] == [batch.examples.data for batch in batches[46:]]


def test_a_stream_starts_again_until_max_steps_also_after_a_resume(tmp_path):
    flags = [*line_job(tmp_path, rows=20), "--streaming", "--eval_share", 0, "--max_steps", 8]
    whole = train(tmp_path / "whole", *flags).ok()
    assert [line["examples"] for line in whole.steps] == [8, 8, 4, 8, 8, 4, 8, 8]
    for step in (3, 5):
        assert train(tmp_path / "run", *flags, hooks=[faults.signal_in_step(step)]).status == 143
    assert_identical_weights(train(tmp_path / "run", *flags), whole)
