"""Only our own files are replaced, and only in the folder that was named."""

import shlex
import shutil

import pytest

from evenstep.cli.flags import read_config
from evenstep.lib.errors import UserError
from evenstep.lib.storage import model_source
from tests.support import faults
from tests.support.encoding import encoded
from tests.support.jobs import EXACT, snapshot, write_rows
from tests.support.launch import Group, evaluate, run_main, start, train, wait_until


def test_a_copy_that_is_resumed_by_its_config_grows_and_the_original_stays(finished, tmp_path):
    copy, before = shutil.copytree(finished, tmp_path / "copy"), snapshot(finished)
    flags = ["--config", str(copy / "config.yaml"), "--resume", "--max_steps", "8"]
    assert Group(run_main, "train", *flags, folder=copy).wait().ok().steps[-1]["step"] == 8
    assert snapshot(finished) == before


def test_a_longer_run_keeps_what_the_user_added_and_sets_aside_what_they_edited(finished, tmp_path):
    added = ["model/LICENSE", "model/.git/HEAD", "model/eval/metrics.json", "checkpoints/step-6/notes.txt"]
    edited, weights = (
        ["model/README.md", "predictions.csv"],
        (finished / "model/model.safetensors").read_bytes(),
    )
    for name in added + edited:
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_text(name)
    run = train(finished, "--resume", "--max_steps", 8, "--save_total_limit", 1).ok()
    assert [(finished / name).read_text() for name in added] == added
    assert [path.read_text() for path in sorted(snapshot(finished / "kept-1"))] == edited
    assert "kept-1" in run.output and "`model/README.md`" in run.output
    assert (finished / "model/model.safetensors").read_bytes() != weights
    assert "Moved" not in train(finished, "--resume", "--max_steps", 9).ok().output


def test_merging_removes_only_the_adapters_from_the_model(tiny, tmp_path):
    train(tmp_path, *tiny.job("adapters"), *EXACT, "--max_steps", 1).ok()
    (tmp_path / "model/LICENSE").write_text("mine")
    train(tmp_path, "--resume", "--merge_lora").ok()
    assert (tmp_path / "model/LICENSE").read_text() == "mine" and not list(tmp_path.glob("model/adapt*"))


def test_a_model_that_is_a_link_is_not_written_through(finished, tmp_path):
    elsewhere = (finished / "model").rename(tmp_path / "elsewhere")
    (finished / "model").symlink_to(elsewhere)
    before = snapshot(elsewhere)
    assert train(finished, "--resume", "--max_steps", 8).ok().weights
    assert snapshot(elsewhere) == before and not (finished / "model").is_symlink()


def test_an_output_folder_that_is_also_an_input_is_refused(tiny, line, tmp_path):
    base = shutil.copytree(tiny.model("gpt2"), tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    before = snapshot(tmp_path)
    train(tmp_path / "link", *tiny.job("language-model"), "--model", base).refused("--model", "--output_dir")
    evaluate(base, *tiny.job("language-model"), "--model", base).refused("--model", "--output_dir")
    for data in (tmp_path, tmp_path / "*.jsonl"):
        train(tmp_path, *line, "--train_data", data).refused("--train_data", "--output_dir")
    assert snapshot(tmp_path) == before
    train(tmp_path, *line).ok()  # a file in it is safe


def test_a_live_evaluation_holds_its_folder(finished, line, tmp_path):
    hooks = [faults.evaluate_once_there_is(tmp_path / "go")]
    live = start("eval.py", tmp_path / "out", "--model", finished, hooks=hooks)
    try:
        wait_until((tmp_path / "out").exists)
        train(tmp_path / "out", *line).refused("Another live run")
    finally:
        (tmp_path / "go").touch()
    assert live.wait().ok().metrics


def test_a_model_is_not_replaced_by_a_run_that_starts_over(finished):
    train(finished, "--resume", "--max_steps", 9, hooks=[faults.signal_in_step(7)])
    shutil.rmtree(finished / "checkpoints")
    before = snapshot(finished)
    train(finished, "--resume", "--learning_rate", 0.5).refused("--learning_rate was")
    train(finished, "--resume").refused("no checkpoint", f"--model {finished}")
    assert snapshot(finished) == before


def test_a_tilde_is_the_home_folder(line, tmp_path):
    options = {"env": {"HOME": tmp_path / "home"}, "cwd": tmp_path}
    train("~/run", *line, hooks=[faults.signal_in_step(1)], **options)
    assert "Resuming" in train("~/run", "--resume", **options).ok().output
    assert (tmp_path / "home/run/model").is_dir() and not (tmp_path / "~").exists()


def test_a_relative_glob_works_where_the_folder_has_brackets(tiny, tmp_path, monkeypatch):
    (tmp_path / "data [v2]").mkdir()
    monkeypatch.chdir(tmp_path / "data [v2]")
    write_rows(tmp_path / "data [v2]/a.jsonl", [{"text": "sun rain"}])
    stored = read_config("train", ["--train_data", "*.jsonl"]).train_data
    monkeypatch.chdir(tmp_path)
    assert len(encoded("causal-lm", tiny.model("gpt2"), stored).split.rows) == 1


def test_the_commands_that_are_printed_are_quoted(line, tmp_path):
    folder = tmp_path / "a --model b"
    last_line = train(folder, *line).ok().output.splitlines()[-1]
    assert shlex.split(last_line)[-4:] == ["--model", str(folder), "--eval_data", "YOUR_FILE"]
    shutil.rmtree(folder / "model")
    with pytest.raises(UserError) as error:
        model_source(str(folder))
    assert shlex.split(str(error.value))[-1] == str(folder)
