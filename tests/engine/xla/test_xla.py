"""The real XLA path, on XLA's CPU device. `make test-xla` builds the environment that these need."""

import json
import re
import shutil
import sys
from itertools import pairwise

import psutil
import pytest
import torch

from evenstep.lib.storage import saved_steps
from tests.support import faults
from tests.support.checkout import edited_checkout
from tests.support.jobs import (
    AROUND_BERT,
    BUILT_IN,
    DROPPING,
    EXACT,
    assert_same_predictions,
    assert_same_run,
    assert_same_steps,
    needs,
    own_task,
    write_rows,
)
from tests.support.launch import ROOT, Result, finish, launcher, popen, shell, train, wait_until
from tests.support.on_xla import ON_XLA, needs_xla, on_xla

pytestmark = needs_xla

SHORT = (*DROPPING, "--batch_size", 5, "--max_steps", 4)


def test_every_task_matches_the_cpu(tiny, tmp_path):
    jobs = {
        name: [*tiny.job(name), *SHORT] for name in (*BUILT_IN, "lora" if "chat" in BUILT_IN else "adapters")
    }
    jobs.get("seq2seq", []).append("--gradient_checkpointing")
    again = {
        f"again-{name}": ["eval", "--model", tmp_path / name]
        for name in {"seq2seq", "text-classification"} & {*jobs}
    }
    runs = on_xla(tmp_path, {name: ["train", *flags] for name, flags in jobs.items()} | again)
    for name, flags in jobs.items():
        assert_same_run(runs[name], train(tmp_path / f"cpu-{name}", *flags).ok())
    for name in again:
        assert_same_predictions(runs[name], runs[name.removeprefix("again-")])
    assert "on the host" not in runs[name].output


def test_the_examples_match_the_cpu(tiny, tmp_path):
    jobs = {name: [*tiny.job(name), *SHORT] for name in (*AROUND_BERT, "coordinates-example", "dpo")}
    jobs["dpo"] += ["--dropout", 0]  # its reference is a companion, which must move to the device
    runs = on_xla(tmp_path, {name: ["train", *flags] for name, flags in jobs.items()})
    for name, flags in jobs.items():
        assert_same_run(runs[name], train(tmp_path / f"cpu-{name}", *flags).ok())


def test_200_steps_of_uneven_text_take_few_compiles_and_checkpoints_move_both_ways(tiny, tmp_path):
    rows = [{"text": "sun rain " * (30 if n % 97 == 0 else 1 + n % 9)} for n in range(301)]
    long = [
        *tiny.job("language-model"),
        "--train_data",
        write_rows(tmp_path / "rows.jsonl", rows),
        *("--max_steps", 200, "--batch_size", 16),
    ]
    moving = [
        *tiny.job("language-model"),
        "--learning_rate",
        0.01,
        "--logging_steps",
        1,
        "--resume",
    ]
    moving += ["--save_steps", 2]
    assert train(tmp_path / "moving", *moving, hooks=[faults.signal_in_step(2)]).status == 143
    large = [*tiny.job("language-model"), "--batch_size", 400, "--max_steps", 1, "--train_data"]
    large.append(write_rows(tmp_path / "large.jsonl", [{"text": "sun rain " * 25}] * 400))
    padded = [*tiny.job("classifier", 40), "--fast_paths", "false", "--batch_size", 4, "--max_steps", 6]
    jobs = {"long": [*long, "--logging_steps", 1], "moving": moving, "large": large}
    jobs["padded"] = [*padded, "--logging_steps", 1]
    if "chat" in BUILT_IN:  # a Llama in bf16, whose keys are float32 and whose values are not
        jobs["lora"] = [*tiny.job("lora"), "--mixed_precision", "bf16", "--max_steps", 1]
    runs = on_xla(tmp_path, {name: ["train", *flags] for name, flags in jobs.items()})
    assert "of a fixed shape, 200 x 51" in runs["large"].output and "on the host" not in runs["large"].output

    counts = [line["compiles"] for line in runs["long"].steps]
    assert len(counts) == 200 and counts[-1] <= 12 and counts[99] == counts[-1], counts
    for name, steps in (("long", slice(100, None)), ("padded", slice(2, None))):
        pairs = pairwise(runs[name].steps[steps])
        assert {(new["graphs"] - old["graphs"], new["reads"] - old["reads"]) for old, new in pairs} == {
            (2, 1)
        }
    tokens, computed = (sum(line[key] for line in runs["long"].steps) for key in ("tokens", "padded_tokens"))
    assert tokens > 0.75 * computed and "examples packed into" in runs["long"].output
    whole = train(tmp_path / "whole", *moving).ok()
    assert_same_steps(runs["moving"], whole)
    # Back to the CPU, from the checkpoint that XLA wrote at step 4.
    shutil.rmtree(tmp_path / "moving/checkpoints/step-6")
    facts = tmp_path / "moving/run.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"finished": False}))
    back = train(tmp_path / "moving", *moving).ok()
    assert "step-4" in back.output
    assert_same_steps(back, whole)


@pytest.mark.parametrize("replicas", [2, 4])
def test_replicas_match_one_cpu_process_and_bf16_keeps_counts_and_weights_in_float32(
    tiny, tmp_path, replicas
):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "sun rain hill road boat tree bird"}] * 143)
    counted = [*tiny.job("language-model"), *EXACT, "--train_data", rows, "--eval_data", rows]
    counted += ["--batch_size", 143, "--max_steps", 1]
    jobs = {
        name: [*tiny.job(name, held=11), *SHORT] for name in ("language-model", "seq2seq")[: 4 // replicas]
    }
    # Two ways to ask for bf16: our flag, and the launcher's, which by itself would make every tensor bf16.
    bf16 = ["--mixed_precision", "bf16"]
    own, launch = (bf16, []) if replicas == 2 else ([], bf16)
    listed = {name: ["train", *flags, "--mixed_precision", "no"] for name, flags in jobs.items()}
    runs = on_xla(tmp_path, {"bf16": ["train", *counted, *own]} | listed, replicas, launch)

    for name, flags in jobs.items():
        assert_same_run(runs[name], train(tmp_path / f"cpu-{name}", *flags).ok())
        assert [line["index"] for line in runs[name].predictions] == list(range(11))
    run, full = runs["bf16"], train(tmp_path / "cpu", *counted).ok()
    assert run.steps[0]["targets"] == run.metrics["targets"] == 1001
    assert run.steps[0]["loss"] == pytest.approx(full.steps[0]["loss"], rel=0.02)
    assert run.steps[0]["loss"] != pytest.approx(full.steps[0]["loss"], rel=1e-6)
    assert any((weight != weight.bfloat16()).any() for weight in run.weights.values())
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    assert "bf16 multiplied at the default" in run.output and "model multiplied at the highest" in run.output


def test_two_replicas_stay_equal_after_skipped_steps_and_adam_forgets_them(tiny, tmp_path):
    # A Llama, since Adam would blow up the rounding noise that is the gradient of GPT-2's key bias.
    flags = [*tiny.job("language-model"), "--model", tiny.model("llama"), *SHORT, "--max_steps", 5]
    flags += ["--optim", "adamw", "--learning_rate", 0.01, "--weight_decay", 0.1]
    run = on_xla(tmp_path, {"nan13": ["train", *flags]}, replicas=2)["nan13"]
    first, second = re.findall(r"weights ([0-9a-f]{32})", run.output)
    assert first == second and [line.get("skipped") for line in run.steps] == [True, None, True, None, None]
    alone = train(tmp_path / "cpu", *flags, hooks=[faults.nan_in_steps({1, 3})]).ok()
    torch.testing.assert_close(run.weights, alone.weights, atol=1e-5, rtol=0)


def test_batch_norm_a_coupled_loss_and_noise_match_the_cpu_on_one_replica_and_on_three(tiny, tmp_path):
    """The last batch of an epoch is short, and no dummy example may fill it."""
    flags = [*EXACT, "--batch_size", 10, "--max_steps", 4]
    jobs = {
        "pictures": [*tiny.job("pictures", 25), *flags, "--virtual_devices", 2],
        "frozen": [*tiny.job("pictures", 25), *flags, "--freeze", "1", "4", "--max_steps", 2],
        "coupled": ["--task", own_task("InBatchNegatives"), *flags, "--batch_size", 25],
        "noisy": ["--task", f"{ROOT}/tests/support/noisy.py:Diffusion", *flags],
        "padded": ["--task", f"{ROOT}/tests/support/broken.py:Normed", *flags, "--max_steps", 2],
        "unpadded": ["--task", f"{ROOT}/tests/support/broken.py:NoMask", *SHORT, "--max_steps", 1],
    }
    (tmp_path / "three").mkdir()
    listed = {name: ["train", *flags] for name, flags in jobs.items()}
    one, three = on_xla(tmp_path, listed), on_xla(tmp_path / "three", listed, replicas=3)
    for name, flags in jobs.items():
        on_cpu = train(tmp_path / f"cpu-{name}", *flags).ok()
        assert_same_run(one[name], on_cpu)
        assert_same_run(three[name], on_cpu)


def test_a_late_draw_on_the_device_stops_the_run(tmp_path):
    flags = ["--task", f"{ROOT}/tests/support/noisy.py:LateTorch", *SHORT, "--output_dir", tmp_path]
    shell(sys.executable, "train.py", *flags, env=ON_XLA).refused("Step 2 drew", "--virtual_devices 1")


def test_packed_shapes_with_filler_match_the_plain_path_on_the_cpu(tiny, tmp_path):
    rows = [
        {"text": "sun rain " * (25 if n % 9 == 0 else 1 + n % 4), "label": "ab"[n % 2]} for n in range(43)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [*DROPPING, "--train_data", data, "--eval_data", data, "--batch_size", 17, "--max_steps", 3]
    names = {"language-model", "text-classification"} & {"language-model", *BUILT_IN}
    jobs = {name: [*tiny.job(name), *flags] for name in names}
    runs = on_xla(tmp_path, {name: ["train", *job] for name, job in jobs.items()}, replicas=2)
    for name, job in jobs.items():
        assert_same_run(runs[name], train(tmp_path / f"cpu-{name}", *job, "--fast_paths", "false").ok())
    assert runs[name].output.count("9 examples packed into") == len(jobs)
    assert "packing, the chunked head" in runs[name].output


def test_a_process_with_several_devices_is_refused():
    run = shell(sys.executable, "train.py", env=ON_XLA | {"CPU_NUM_DEVICES": "2"})
    run.refused("2 XLA devices", "accelerate_configs/tpu.yaml")


def test_notebook_launcher_on_its_tpu_branch(tiny, tmp_path):
    flags = [*tiny.job("classifier"), *SHORT]
    command = [
        sys.executable,
        "-m",
        "tests.support.replicas",
        2,
        "notebook",
        *flags,
        "--output_dir",
        tmp_path / "xla",
    ]
    run = shell(*command, env=ON_XLA, folder=tmp_path / "xla")
    assert_same_run(run, train(tmp_path / "cpu", *flags).ok())
    assert "on TPU cores" in run.output and "2 x XLA" in run.output


def test_balancing_is_refused():
    shell(sys.executable, "train.py", "--balance", "speed", env=ON_XLA).refused("--balance speed", "XLA")


def test_a_signal_saves_though_the_launcher_trains_in_a_thread(tiny, tmp_path):
    flags = [*tiny.job("coordinates-example"), "--max_steps", 10**6, "--output_dir", tmp_path]
    process, log = popen(*launcher("tpu"), "train.py", *flags, env=ON_XLA), tmp_path / "log.jsonl"
    wait_until(lambda: process.poll() is not None or (log.exists() and log.stat().st_size), timeout=300)
    (worker,) = [one for one in psutil.Process(process.pid).children() if "spawn_main" in str(one.cmdline())]
    worker.terminate()
    run = finish(process, timeout=60)
    assert "Stopped by SIGTERM" in run.output and saved_steps(tmp_path / "checkpoints"), run.output
    assert "Warning" not in run.output


def test_the_default_job_runs_through_the_launcher(tmp_path):
    needs("text-classification")
    flags = ["--dropout", 0, "--max_steps", 2, "--logging_steps", 1]
    run = shell(*launcher("tpu"), "train.py", *flags, "--output_dir", tmp_path / "xla", env=ON_XLA).ok()
    assert "1 x XLA" in run.output
    assert_same_steps(Result(0, run.output, tmp_path / "xla"), train(tmp_path / "cpu", *flags).ok())


def test_edits_take_effect_and_their_state_moves_from_the_cpu(tiny, tmp_path):
    titles = ("Layer-wise rates", "A z-loss", "An EMA", "A logged value", "A new flag")
    copy, flags = (
        edited_checkout(tmp_path / "copy", *titles),
        [*tiny.job("causal-lm"), *SHORT, "--momentum", 0.9],
    )
    edited = [faults.use_checkout(copy)]
    assert train(tmp_path / "xla", *flags, hooks=[*edited, faults.signal_in_step(2)]).status == 143
    command = [*launcher("tpu"), "train.py", "--resume", "--output_dir", tmp_path / "xla"]
    run = shell(*command, cwd=copy, env=ON_XLA | {"PYTHONPATH": str(copy / "src")}, folder=tmp_path / "xla")
    assert_same_run(run, train(tmp_path / "cpu", *flags, hooks=edited).ok())
    assert "1 x XLA" in run.output and "step-2" in run.output
