"""A damaged file gets a message that names it, and a way on that works."""

import json
import os
import shutil

import pytest

from evenstep.lib.errors import UserError
from tests.support import faults
from tests.support.encoding import encoded
from tests.support.jobs import EXACT, assert_identical_weights, needs, snapshot, write_rows
from tests.support.launch import evaluate, train

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize(
    "damage", [cut_short, lambda path: path.write_bytes(POINTER)], ids=["cut", "pointer"]
)
def test_a_models_file_is_named(tiny, tmp_path, name, damage):
    model = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    damage(model / name)
    with pytest.raises(UserError, match=f"{name} is (damaged.*Fetch it again|only a Git LFS pointer)"):
        encoded("causal-lm", model, tiny.data("causal-lm", 3)).model()


@pytest.mark.parametrize("damage", ["cut", "flipped bit", "deleted"])
def test_a_runs_model_is_written_anew(finished, tmp_path, damage):
    weights = finished / "model/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1] * (damage != "cut")))
    if damage == "cut":
        evaluate(tmp_path / "out", "--model", weights.parent, "--eval_data", tmp_path / "held.jsonl").refused(
            weights
        )
    if damage == "deleted":
        shutil.rmtree(weights.parent)
    evaluate(tmp_path / "out", "--model", finished).refused(f"--resume --output_dir {finished}")
    weights.unlink(missing_ok=True)
    train(finished, "--resume").ok()
    assert weights.read_bytes() == whole


def test_with_neither_model_nor_checkpoint_the_advice_is_no_circle(finished):
    for name in ("model", "checkpoints"):
        shutil.rmtree(finished / name)
    assert "--model" not in train(finished, "--resume").refused("no checkpoint", "Start again").output


def test_a_full_disk_under_the_final_model_loses_nothing(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *EXACT, "--max_steps", 1]
    full = train(tmp_path / "run", *flags, hooks=[faults.disk_full_for_the_model()])
    assert full.status == 1 and "File too large" in full.output and "--resume" in full.output
    assert "Traceback" not in full.output
    assert_identical_weights(train(tmp_path / "run", "--resume"), train(tmp_path / "whole", *flags).ok())


def test_foreign_lines_in_the_log_are_set_aside(stopped):
    with (stopped / "log.jsonl").open("a") as log:
        log.write('{"note": "mine"}\n[1]\n{"step": "two"}\nwords\n')
    run = train(stopped, "--resume").ok()
    assert "log.jsonl has 4 line(s)" in run.output and "mine" in (stopped / "damaged-1-log.jsonl").read_text()
    assert [line["step"] for line in run.steps] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("content", ['{"format": 1}', '{"format": 1, "fin', None])
def test_run_json_is_restored_from_a_checkpoint(stopped, content):
    (stopped / "run.json").write_text(content) if content else (stopped / "run.json").unlink()
    spare = stopped / "checkpoints/step-2/run.json"
    assert (
        "--resume" not in train(stopped, "--resume").refused(f"{stopped}/run.json is damaged", spare).output
    )
    shutil.copy(spare, stopped)
    assert "Resuming" in train(stopped, "--resume").ok().output


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_config_that_is_cut_short_is_refused_and_can_be_done_without(stopped, kept):
    config = stopped / "config.yaml"
    lines = config.read_text().splitlines(keepends=True)
    config.write_text("".join(lines[: int(kept * len(lines))]))
    train(stopped, "--resume").refused(config, "delete it")
    config.unlink()
    assert "Resuming" in train(stopped, "--resume").ok().output and config.read_text() == "".join(lines)


def test_damaged_metrics_are_written_anew(finished):
    metrics = json.loads((finished / "metrics.json").read_text())
    cut_short(finished / "metrics.json")
    train(finished, "--resume").refused("metrics.json is damaged", "Delete it")
    (finished / "metrics.json").unlink()
    assert train(finished, "--resume").ok().metrics == metrics


def test_a_folder_with_anothers_config_is_not_said_to_be_resumable(line, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    before = snapshot(tmp_path)
    assert "--resume" not in train(tmp_path, *line).refused("config.yaml", "--output_dir").output
    assert snapshot(tmp_path) == before


def test_names_that_the_terminal_cannot_encode_stop_nothing(tiny, tmp_path):
    rows = [{"text": "sun", "label": label} for label in "好坏好坏"]
    data = write_rows(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), rows)
    flags = [*tiny.job("classifier"), *EXACT, "--train_data", data, "--eval_data", data, "--max_steps", 1]
    run = train(tmp_path / "run", *flags, hooks=[faults.on_windows()]).ok()
    assert "Since the run" not in evaluate(tmp_path / "out", "--model", run.folder).ok().output
    assert train(run.folder, "--resume", "--max_steps", 2).ok().steps[-1]["step"] == 2


def test_adapters_go_on_a_trained_head_of_tags_and_take_other_tags_later(tiny, tmp_path):
    flags = [*tiny.job(needs("token-classification")), *EXACT, "--max_steps", 1]
    trained = train(tmp_path / "a", *flags).ok().folder
    adapted = train(tmp_path / "b", *flags, "--model", trained, "--lora").ok().folder
    names = ["O", "B-X", "B-Y", "I-X", "I-Y"]
    again = train(tmp_path / "c", *flags, "--model", adapted, "--labels", *names).ok()
    assert {len(w) for name, w in again.weights.items() if name.endswith("classifier.bias")} == {5}
