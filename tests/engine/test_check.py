import pytest

from tests.support.jobs import JOBS, needs, write_rows
from tests.support.launch import ROOT, train


def check(tmp_path, *flags):
    result = train(tmp_path / "run", *flags, "--check", cwd=tmp_path)
    assert not (tmp_path / "run").exists() and not (tmp_path / "runs").exists()
    return result


def planted(tmp_path, name):
    return check(tmp_path, "--task", f"{ROOT}/tests/support/broken.py:{name}")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("LooseTensor", ["`Net.scale`", "register_buffer", "at least two devices"]),
        ("PlainList", ["`Net.layers`", "nn.ModuleList"]),
        ("WeightsOnTheTask", ["`Variant.weight`"]),
        ("MadeOnTheCpu", ["made at broken.py, line", "device=x.device"]),
        ("MadeOnCuda", ["broken.py, line", "fixed device cuda:0"]),
        ("MovedToCuda", ["fixed device cuda"]),
        ("WrongView", ["(10, 4)", "first axis", "flatten(1)"]),
        ("FlatLoss", ["first axis"]),
        ("Broadcast", ["broadcasts silently", "(3, 1) against (3,)"]),
        ("BroadcastInLoss", ["broadcasts silently"]),
        ("BatchMean", ["per-example sums", 'reduction="none"']),
        ("TokenMean", ["mean over an example's targets"]),
        ("DividedByBatch", ["divided by the batch size"]),
        ("NoMask", ["mask is missing"]),
        ("Unused", ["spare.weight", "DDP"]),
        ("FastButWrong", ["fast paths", "--fast_paths false"]),
        ("Wrapped", ["nn.DataParallel", "plain model"]),
    ],
)
def test_each_fault_is_named_with_its_fix(tmp_path, name, words):
    planted(tmp_path, name).refused("1 fault", *words)


@pytest.mark.parametrize(("name", "cause"), [("Normed", "BatchNorm"), ("Coupled", "a coupled loss")])
def test_examples_that_mix_are_no_fault(tmp_path, name, cause):
    output = planted(tmp_path, name).ok().output
    assert f"1 virtual device for {cause}" in output
    assert ("Warning: An example's loss depends on the others" in output) == (name == "Coupled")


@pytest.mark.parametrize("name", ["Sound", "MovedByHand", "MadeOnTheInputsDevice", *JOBS])
def test_no_false_alarm(tiny, tmp_path, name):
    output = (check(tmp_path, *tiny.job(name)) if name in JOBS else planted(tmp_path, name)).ok().output
    assert name != "causal-lm" or "compared with the plain one: packing, the chunked head." in output
    assert "No fault found" in output and "Not checked: devices, in code" in output
    assert all("shared by train and eval" in line for line in output.splitlines() if "Warning" in line), (
        output
    )


def test_the_data_is_summed_up(tiny, tmp_path):
    rows = [{"text": "sun " * count, "label": "ab"[count > 2]} for count in range(1, 8)]
    data = [
        "--train_data",
        write_rows(tmp_path / "a.jsonl", rows),
        "--eval_data",
        write_rows(tmp_path / "b.jsonl", rows[:2]),
    ]
    output = (
        check(
            tmp_path,
            "--task",
            needs("text-classification"),
            "--model",
            tiny.model("bert"),
            *data,
            "--max_length",
            7,
        )
        .ok()
        .output
    )
    for fact in (
        "Training: 7 rows",
        "b 5, a 2",
        "shortest 3, median 6, longest 7",
        "truncated: 2",
        "and eval: 2",
        "sun </s> -> [[a]]",
    ):
        assert fact in output
