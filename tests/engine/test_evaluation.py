import json
import math

import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from evenstep.cli.flags import read_config
from tests.support import faults
from tests.support.broken import Sound
from tests.support.jobs import LABELS, MODELS, assert_same_predictions, needs, own_task, write_rows
from tests.support.launch import evaluate, read_lines, train


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *tiny.job("classifier"), "--learning_rate", 0.01).ok()


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 7, 16, 17])
def test_each_row_is_scored_once_in_input_order(tiny, tmp_path, count, processes):
    data, folder = tiny.data("causal-lm", count, 2), tiny.model("gpt2")
    flags = [
        "--task",
        own_task("LanguageModel"),
        "--model",
        folder,
        "--eval_data",
        data,
        "--max_micro_batch_size",
        4,
    ]
    result = evaluate(tmp_path, *flags, processes=processes).ok()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([tokenizer(row["text"] + " </s>")["input_ids"]]) for row in read_lines(data)]
    losses, targets = [model(ids, labels=ids).loss.item() for ids in rows], [ids.numel() - 1 for ids in rows]
    assert [line["index"] for line in result.predictions] == list(range(count))
    assert [line["loss"] for line in result.predictions] == pytest.approx(losses, rel=1e-5)
    loss = sum(a * b for a, b in zip(losses, targets)) / sum(targets)
    expected = {"loss": loss, "perplexity": math.exp(loss), "examples": count, "targets": sum(targets)}
    assert result.metrics == pytest.approx(expected | {"truncated": 0}, rel=1e-5)


def test_classes_match_pipeline_and_scikit_learn_over_several_gathers(tiny, run, tmp_path):
    data = tiny.data("text-classification", 523, 3)
    flags = ["--model", run.folder, "--eval_data", data, "--metrics", "matthews_correlation"]
    result = evaluate(tmp_path, *flags, processes=2).ok()
    classify = transformers.pipeline("text-classification", run.folder / "model", device="cpu")
    answers = classify([row["text"] for row in read_lines(data)])
    predicted, scores = [one["label"] for one in answers], [one["score"] for one in answers]
    assert [line["probability"] for line in result.predictions] == pytest.approx(scores, rel=1e-4)
    labels = [row["label"] for row in read_lines(data)]
    assert [(line["prediction"], line["label"]) for line in result.predictions] == list(
        zip(predicted, labels)
    )
    assert result.metrics["accuracy"] == pytest.approx(accuracy_score(labels, predicted))
    assert result.metrics["f1"] == pytest.approx(f1_score(labels, predicted, average="macro"))
    assert result.metrics["matthews_correlation"] == pytest.approx(matthews_corrcoef(labels, predicted))
    assert classify("sun rain " * 2500, truncation=True)[0]["label"] in LABELS


def test_a_file_without_labels_gives_predictions_only(tiny, run, tmp_path):
    rows = [{"text": row["text"]} for row in read_lines(tiny.data("text-classification", 7, 1))]
    result = evaluate(
        tmp_path / "out", "--model", run.folder, "--eval_data", write_rows(tmp_path / "new.jsonl", rows)
    )
    assert result.ok().predictions == [
        {key: line[key] for key in ("index", "prediction", "probability")} for line in run.predictions
    ]
    assert {path.name for path in result.folder.iterdir()} == {"predictions.jsonl", "predictions.csv"}


def test_the_held_out_rows_are_named_seeded_and_not_trained_on(tiny, tmp_path):
    data = tiny.data("text-classification", 40)
    flags = [
        *("--task", own_task("Classifier")),
        "--model",
        tiny.model("bert"),
        "--train_data",
        data,
        "--num_train_epochs",
        1,
        "--logging_steps",
        1,
    ]
    run = train(tmp_path / "a", *flags).ok()
    assert "holding out 4 of 40 rows" in run.output
    assert sum(line["examples"] for line in run.steps) == 36
    assert [line["label"] for line in run.predictions] == [
        read_lines(data)[line["line"] - 1]["label"] for line in run.predictions
    ]
    assert_same_predictions(evaluate(tmp_path / "b", "--model", run.folder).ok(), run)
    other = train(tmp_path / "c", *flags, "--seed", 1).ok()
    assert [line["line"] for line in other.predictions] != [line["line"] for line in run.predictions]


def test_column_flags_of_the_run_do_not_bind_another_file(tiny, tmp_path):
    rows = [{"a": "sun", "b": "rain hill", "kind": LABELS[i % 3]} for i in range(9)]
    flags = [
        "--task",
        own_task("Classifier"),
        "--model",
        tiny.model("bert"),
        "--text_column",
        "b",
        "--label_column",
        "kind",
        "--max_steps",
        1,
    ]
    run = train(tmp_path / "run", *flags, "--train_data", write_rows(tmp_path / "rows.jsonl", rows)).ok()
    other = ["--model", run.folder, "--eval_data", tiny.data("text-classification", 7, 1)]
    assert evaluate(tmp_path / "a", *other).ok().metrics["examples"] == 7
    evaluate(tmp_path / "b", *other, "--text_column", "b").refused(
        "has no column `b` (--text_column)", "`text`"
    )


def test_running_out_of_memory_cuts_an_evaluation_finer(run, tmp_path):
    hooks = [faults.out_of_memory(above=1, process=1, training_only=False)]
    result = evaluate(tmp_path, "--model", run.folder, processes=2, hooks=hooks).ok()
    assert "Process 1 ran out of memory" in result.output
    assert_same_predictions(result, run)


def test_a_model_folder_alone_knows_its_task(tiny, run, tmp_path):
    flags = ["--model", run.folder / "model", "--eval_data", tiny.data("text-classification", 7, 1)]
    assert_same_predictions(evaluate(tmp_path, *flags).ok(), run)
    assert json.loads((run.folder / "model/config.json").read_text())["label2id"] == {
        "blue": 0,
        "green": 1,
        "red": 2,
    }


@pytest.mark.parametrize("task", ["causal-lm", "seq2seq", "text-classification"])
def test_the_task_of_another_partys_model_is_told_from_its_architecture(tiny, task):
    assert read_config("eval", ["--model", str(tiny.model(MODELS[needs(task)]))]).task == task


def test_a_named_loss_that_only_some_batches_have_is_gathered(tmp_path):
    (tmp_path / "task.py").write_text(
        "from tests.support.broken import Sound\n"
        "class Sometimes(Sound):\n"
        "    def predict(self, model, output, batch): return output.sum(1) * 0\n"
        "    def loss(self, output, batch):\n"
        "        is_long = ((batch['inputs'] != 0).sum(1) > 17).float()\n"
        "        extra = {'long': is_long} if is_long.any() else {}\n"
        "        return {'main': super().loss(output, batch)} | extra\n"
    )
    flags = ["--task", f"{tmp_path}/task.py:Sometimes", "--eval_data", "all", "--max_steps", 1]
    run = train(tmp_path / "run", *flags).ok()
    lengths = [len(row["ids"]) for row in Sound.read(None, None)]
    assert run.metrics["loss_long"] == pytest.approx(sum(n > 17 for n in lengths) / sum(lengths))
    several = evaluate(tmp_path / "out", "--model", run.folder, "--max_micro_batch_size", 2, processes=3)
    assert_same_predictions(several.ok(), run)
