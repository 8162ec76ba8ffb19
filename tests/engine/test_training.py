"""The loop against transformers' own losses, and its settings."""

import re

import pytest
import torch

from tests.support import faults
from tests.support.jobs import DROPPING, EXACT, LABELS, assert_identical_weights, assert_same_run
from tests.support.launch import train
from tests.support.plain import losses_and_norms, plain_loop


@pytest.mark.parametrize("task", ["text-classification", "causal-lm"])
@pytest.mark.parametrize(("rows", "processes", "most"), [(31, 1, 1), (31, 2, 5), (31, 3, 2), (2, 3, 5)])
def test_sgd_matches_transformers_own_loss(tiny, tmp_path, task, rows, processes, most):
    flags = [*tiny.job(task, rows), *EXACT, "--batch_size", 5, "--max_steps", 9, "--labels", *LABELS]
    run = train(tmp_path, *flags, "--max_micro_batch_size", most, processes=processes).ok()
    logged, weights = plain_loop(
        tiny, task, rows, 9, lambda model: torch.optim.SGD(model.parameters(), lr=0.05)
    )
    assert losses_and_norms(run) == pytest.approx(logged, rel=1e-4)
    torch.testing.assert_close(run.weights, {name: weights[name] for name in run.weights}, atol=1e-5, rtol=0)


def test_adamw_with_warmup_decays_only_matrices(tiny, tmp_path):
    def adamw(model):
        groups = [
            {
                "params": [
                    w for name, w in model.named_parameters() if ("bias" in name or "ln_" in name) == spared
                ]
            }
            | {"weight_decay": 0.0 if spared else 2.0}
            for spared in (False, True)
        ]
        return torch.optim.AdamW(groups, lr=0.01)

    flags = [
        "--batch_size",
        5,
        "--max_steps",
        8,
        "--dropout",
        0,
        "--logging_steps",
        1,
        "--learning_rate",
        0.01,
    ]
    run = train(
        tmp_path, *tiny.job("language-model"), *flags, "--weight_decay", 2, "--warmup_steps", 0.25
    ).ok()
    assert losses_and_norms(run) == pytest.approx(plain_loop(tiny, "causal-lm", 11, 8, adamw, 2)[0], rel=1e-4)


def test_an_epoch_uses_every_row_once_and_evaluates_when_asked(tiny, tmp_path):
    flags = ["--batch_size", 4, "--num_train_epochs", 2, "--eval_steps", 2, "--logging_steps", 1]
    run = train(tmp_path, *tiny.job("classifier"), *flags, processes=2).ok()
    assert [line["examples"] for line in run.steps] == [4, 4, 3] * 2
    assert [line["step"] for line in run.log if "eval_loss" in line] == [2, 4, 6]
    assert run.log[-1]["eval_accuracy"] == run.metrics["accuracy"]
    assert run.output.count("Devices") == 1 and "2 x CPU" in run.output and "Warning" not in run.output


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_computes_in_16_bits_over_float32_weights(tiny, tmp_path, precision):
    flags = [
        *tiny.job("language-model"),
        "--model",
        tiny.model("llama"),
        *EXACT,
        "--max_steps",
        8,
        "--batch_size",
        11,
    ]
    full = train(tmp_path / "full", *flags).ok()
    mixed = train(tmp_path / "mixed", *flags, "--mixed_precision", precision, processes=2).ok()
    first = next(line for line in mixed.steps if not line.get("skipped"))
    assert first["loss"] != pytest.approx(full.steps[0]["loss"], rel=1e-6)
    assert (first["loss"], first["grad_norm"]) == pytest.approx(losses_and_norms(full)[:2], rel=0.05)
    assert mixed.steps[-1]["loss"] < first["loss"]
    assert {weight.dtype for weight in mixed.weights.values()} == {torch.float32}


def test_fp16_lowers_its_scale_after_an_overflow(tiny, tmp_path):
    flags = [*tiny.job("language-model"), "--max_steps", 4, "--mixed_precision", "fp16", "--logging_steps", 1]
    run = train(tmp_path, *flags, hooks=[faults.nan_in_steps({1})]).ok()
    state = (tmp_path / "checkpoints/step-4/state.json").read_text()
    skipped = sum(line.get("skipped", False) for line in run.steps)
    assert skipped >= 1 and f'"scale": {65536 / 2**skipped}' in state


def test_one_all_reduce_a_step_and_no_host_sync_per_micro_batch(tiny, tmp_path):
    flags = [*tiny.job("coordinates-example", 9), "--max_micro_batch_size", 1, "--max_steps", 3]
    run = train(tmp_path, *flags, processes=2, hooks=[faults.print_syncs()]).ok()
    counts = [tuple(map(int, found)) for found in re.findall(r"syncs (\d+) (\d+) (\d+)", run.output)]
    assert {micro_batches for micro_batches, _, _ in counts} == {4, 1}
    # The norm, to decide and to log; the loss; signals and timings; a DatasetTask's counts of targets.
    assert {(reads, reduces) for _, reads, reduces in counts} == {(5, 1)}


def test_the_launchers_accumulation_setting_does_not_rescale_the_gradient(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *EXACT, "--max_steps", 2]
    run = train(tmp_path / "a", *flags, env={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": 4})
    assert_same_run(run, train(tmp_path / "b", *flags).ok())


def test_torch_compile_sees_few_shapes_and_gives_the_same_run(tiny, tmp_path):
    flags = [*tiny.job("classifier", 31), *DROPPING, "--batch_size", 2, "--max_steps", 17]
    run = train(tmp_path / "a", *flags, "--torch_compile", hooks=[faults.count_compiles()])
    assert_same_run(run, train(tmp_path / "b", *flags).ok())
    assert 1 <= run.output.count("compiled a graph") <= 2


def test_named_losses_are_logged_and_add_up(tiny, tmp_path):
    run = train(tmp_path, *tiny.job("translation-example"), "--max_steps", 2, "--smoothing", 0.25).ok()
    for line in (*run.steps, run.metrics):
        assert line["loss"] == pytest.approx(line["loss_words"] + line["loss_smoothing"])
        assert 0 < line["loss_smoothing"] < line["loss_words"]


def print_walks():
    """Over the modules, in each whole turn of the loop."""
    plain, walks = torch.nn.Module.named_children, []
    torch.nn.Module.named_children = lambda self: walks.append(self) or plain(self)
    listing = torch.nn.Module.named_modules
    torch.nn.Module.named_modules = lambda self, *a, **k: walks.append(self) or listing(self, *a, **k)

    def report(step, model):
        print(f"step {step} after {walks.count(model.model.transformer.h[0])} walks")
        walks.clear()
        model.eval() if step == 4 else None

    faults.before_step(report)


def test_a_step_walks_over_the_modules_only_to_clip_and_after_a_change_of_mode(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *DROPPING, "--batch_size", 2, "--max_steps", 5]
    run = train(tmp_path / "watched", *flags, hooks=[print_walks]).ok()
    assert "step 3 after 1 walks" in run.output
    assert_identical_weights(run, train(tmp_path / "plain", *flags).ok())
