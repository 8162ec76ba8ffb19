"""Any architecture, and what a run says that its result depends on."""

import re

import pytest

from tests.support import faults, zoo
from tests.support.jobs import EXACT, assert_identical_weights, assert_same_run, needs, write_rows
from tests.support.launch import ROOT, Group, Result, evaluate, train

CASES = {str(case): case for case in zoo.CASES}
SAME = "the same on any number and kind of devices"
ONE_LENGTH = "so each micro-batch has one length"


def broken(name):
    return ["--task", f"{ROOT}/tests/support/broken.py:{name}"]


def line(run, name):
    (found,) = re.findall(rf"^{name} +(.*)", run.ok().output, re.MULTILINE)
    return found


def print_comparison(case, folder):
    errors, run = zoo.compare(case, folder)
    print(run.output)
    assert all(error <= zoo.TOLERANCE for error in errors), errors


def compared(case, folder):
    needs(case.task)
    return Result(0, Group(print_comparison, case, folder).wait().ok().output, folder / "run")


def flags_of(case, folder):
    """For a model of the zoo, on its rows."""
    zoo.save_model(case, folder / "model")
    data = [
        word
        for role in ("train", "eval")
        for word in (f"--{role}_data", zoo.write_data(case.task, role, folder))
    ]
    return ["--task", needs(case.task), "--model", folder / "model", *data, *EXACT, "--max_steps", 2]


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("text-classification xlnet", ONE_LENGTH),
        ("text-classification modernbert", "not packing, as it changes the results of long rows"),
        ("token-classification convbert", ONE_LENGTH),
        ("token-classification roberta", "Fast     packing\n"),
        ("causal-lm gemma4", "not packing"),
        ("causal-lm mistral long window", "the chunked head; not packing"),
        ("causal-lm bart", "the chunked head"),
        ("causal-lm phimoe", SAME),
        ("chat phi3 longrope", ONE_LENGTH),
        ("seq2seq prophetnet", ONE_LENGTH),
        ("seq2seq switch_transformers router loss", ONE_LENGTH),
        ("image-classification beit", SAME),
    ],
)
def test_an_architecture_agrees_with_its_own_forward_row_by_row(tmp_path, name, says):
    output = compared(CASES[name], tmp_path).output
    assert says in output and (ONE_LENGTH in output) == (says == ONE_LENGTH)


def print_with_dropout(case, folder, *flags):
    errors, run = zoo.compare_with_dropout(case, folder, *flags)
    print(run.output)
    assert all(error <= zoo.TOLERANCE for error in errors), errors


@pytest.mark.parametrize(
    ("name", "flags", "says"),
    [
        ("text-classification bert", [], "packing, first tokens only"),
        ("causal-lm gpt2", [], "packing, the chunked head"),
        ("causal-lm opt", [], "packing, the chunked head"),
        ("chat llama", ["--lora"], "packing, the chunked head"),
        ("seq2seq t5", [], ""),
        ("seq2seq bart", [], ""),
        ("image-classification vit", [], ""),
        ("image-classification swinv2", [], ""),
    ],
)
def test_an_architectures_dropout_is_keyed(tmp_path, name, flags, says):
    needs(CASES[name].task)
    run = Group(print_with_dropout, CASES[name], tmp_path, *flags).wait()
    assert line(run, "Result") == f"{SAME}; random numbers are keyed by example" and says in run.output


def test_a_routers_loss_is_trained_and_named_and_stays_out_of_the_perplexity(tmp_path):
    case = CASES["causal-lm mixtral router loss"]
    run = compared(case, tmp_path / "with")
    without = compared(case._replace(settings={}), tmp_path / "without")
    (step,), (plain,) = run.steps, without.steps
    assert "adds a loss of its own" in run.output and ONE_LENGTH not in run.output
    assert step["loss_model_aux"] == pytest.approx(step["loss"] - plain["loss"], abs=1e-5)
    assert step["loss_model_aux"] > 1e-3 and "loss_model_aux" not in plain
    assert run.metrics["perplexity"] == pytest.approx(without.metrics["perplexity"], rel=1e-5)


def test_one_length_holds_under_shards_when_memory_runs_out_and_within_virtual_groups(tmp_path):
    flags = [*flags_of(CASES["text-classification xlnet"], tmp_path), "--batch_size", 9]
    alone = train(tmp_path / "alone", *flags, "--max_micro_batch_size", 1).ok()
    assert_same_run(train(tmp_path / "a", *flags, processes=2, hooks=[faults.fsdp_on_cpu()]), alone)
    assert_same_run(train(tmp_path / "b", *flags, hooks=[faults.out_of_memory(above=1)]), alone)
    assert_same_run(train(tmp_path / "c", *flags, "--virtual_devices", 2), alone)
    checked = train(tmp_path / "d", *flags, "--check").ok().output
    assert "No fault found" in checked and ONE_LENGTH in checked


@pytest.mark.parametrize("name", ["causal-lm mistral long window", "causal-lm phi3 longrope"])
def test_a_stream_is_probed_up_to_the_length_of_rows_that_are_yet_to_come(tmp_path, name):
    rows = [{"text": "sun rain " * count} for count in (2, 3, 4, 5, 90, 6)]
    flags = [*flags_of(CASES[name], tmp_path), "--train_data", write_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--eval_data", write_rows(tmp_path / "short.jsonl", rows[:2]), "--batch_size", 3]
    flags += ["--streaming", "--shuffle_rows", 3]
    alone = train(tmp_path / "alone", *flags, "--max_micro_batch_size", 1).ok()
    assert_same_run(train(tmp_path / "together", *flags), alone)


def test_the_start_up_line_names_what_the_result_depends_on(tiny, tmp_path):
    def result(name, *flags):
        return line(train(tmp_path / name, *flags, "--max_steps", 1), "Result")

    job = tiny.job("language-model")
    assert result("default", *job) == f"{SAME}; random numbers are keyed by example"
    assert result("none", *job, "--dropout", 0) == SAME
    assert line(evaluate(tmp_path / "out", "--model", tmp_path / "default"), "Result") == SAME
    assert result("late", *broken("CoupledInTraining")) == f"{SAME}; 1 virtual device for a coupled loss"
    assert ONE_LENGTH in result("unmasked", *broken("NoMask"))
    assert re.search(
        r"may depend .* ValueError at broken.py, line \d+: one row", result("odd", *broken("Pairs"))
    )


def test_the_probe_asks_no_more_of_a_task_than_the_loop_does_and_leaves_no_trace(tmp_path):
    run = train(tmp_path, *broken("Fussy"), "--max_steps", 1)
    assert line(run, "Result") == SAME and "calls before: 0 and 0" in run.output


def test_a_model_that_changes_itself_is_named(tmp_path):
    case = zoo.Case("text-classification", "big_bird", {"block_size": 4})
    run = train(tmp_path / "mixed", *flags_of(case, tmp_path))
    assert "changes itself" in line(run, "Result")
    run = train(tmp_path / "renormed", *broken("Renormed"), "--max_steps", 1)
    assert re.search(r"may depend .* rewrites model.embedding.weight", line(run, "Result"))


def test_an_evaluation_leaves_the_weights_that_are_saved_as_they_were_trained(tmp_path):
    flags = flags_of(zoo.Case("causal-lm", "rwkv", {"rescale_every": 1}), tmp_path)
    run = train(tmp_path / "run", *flags, "--learning_rate", 0)
    assert line(run, "Result") == SAME
    assert_identical_weights(run, Result(0, "", tmp_path))


def test_batch_norm_is_named_and_very_few_rows_get_a_warning(tiny, tmp_path):
    flags = [*tiny.job("pictures"), "--max_steps", 1]
    whole, cut = train(tmp_path / "a", *flags), train(tmp_path / "b", *flags, "--virtual_devices", 4)
    assert "1 virtual device for BatchNorm" in line(whole, "Result")
    assert "Warning" not in whole.output and "as few rows as 2" in line(cut, "Warning:")
    unmasked = train(tmp_path / "c", *broken("NoMaskAndNormed"), "--max_steps", 1)
    assert line(unmasked, "Split").endswith(" of 8") and ONE_LENGTH not in unmasked.output
    assert ONE_LENGTH in evaluate(tmp_path / "d", "--model", unmasked.folder).ok().output
