"""Opening a folder is no consent to run its code, and a shared folder tells of no local path."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import yaml

from evenstep.engine.distributed.tensor_files import unpickle
from evenstep.engine.run_folder.checkpoints import checksum_of
from evenstep.lib.errors import UserError
from evenstep.lib.storage import checksum
from tests.support.checkout import loaded_by_card
from tests.support.jobs import BUILT_IN, assert_same_predictions, needs
from tests.support.launch import evaluate, train


def marking(marker):
    return f"\nopen({str(marker)!r}, 'w').close()\n"


@pytest.fixture
def stranger(tmp_path):
    """Another user of the same folders."""
    return {"env": {"XDG_STATE_HOME": tmp_path / "another-home"}}


@pytest.fixture
def marker(finished, tmp_path):
    """It appears when the finished run's task file is run."""
    with (tmp_path / "line.py").open("a") as file:
        file.write(marking(tmp_path / "marker"))
    return tmp_path / "marker"


def test_a_task_file_runs_only_for_the_runs_maker_or_when_named(finished, marker, stranger, tmp_path):
    task, held = f"{tmp_path}/line.py:Line", ["--eval_data", tmp_path / "held.jsonl"]
    evaluate(tmp_path / "a", "--model", finished, **stranger).refused(f"--task {task}")
    evaluate(tmp_path / "a", "--model", finished / "model", *held, **stranger, cwd=tmp_path).refused("--task")
    evaluate(tmp_path / "a", "--model", finished, "--help", **stranger)
    train(finished, "--resume", **stranger).refused("--task")
    train(finished, "--config", finished / "config.yaml", **stranger).refused("--task")
    assert not marker.exists()
    for name, flags, user in [
        ("named", [finished, "--task", task], stranger),
        ("own", [shutil.copytree(finished, tmp_path / "moved")], {}),
        ("own-model", [shutil.copytree(finished / "model", tmp_path / "model"), *held], {}),
    ]:
        evaluate(tmp_path / name, "--model", *flags, **user).ok()
        marker.unlink()


def test_the_id_of_ones_own_run_vouches_for_no_other_code(finished, tmp_path):
    (finished / "mine.py").write_text(marking(tmp_path / "marker"))
    config = yaml.safe_load((finished / "config.yaml").read_text())
    (finished / "config.yaml").write_text(yaml.dump(config | {"task": f"{finished}/mine.py:Mine"}))
    evaluate(tmp_path / "out", "--model", finished).refused("mine.py:Mine")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("flag", ["metrics", "trust_remote_code"])
def test_nor_does_a_metric_file_or_a_models_own_code_run_unasked(tiny, tmp_path, flag):
    run = train(tmp_path / "run", *tiny.job("text-classification"), "--max_steps", 1).ok().folder
    (run / "model/theirs.py").write_text(marking(tmp_path / "marker"))
    edits = {"metrics": [str(run / "model/theirs.py")], "trust_remote_code": True}
    config, model = yaml.safe_load((run / "config.yaml").read_text()), run / "model/config.json"
    (run / "config.yaml").write_text(yaml.dump(config | {flag: edits[flag]}))
    model.write_text(json.dumps(json.loads(model.read_text()) | {"auto_map": {"AutoConfig": "theirs.Own"}}))
    notes = json.loads((run / "model/evenstep.json").read_text())
    (run / "model/evenstep.json").write_text(json.dumps(notes | {"flags": notes["flags"] | edits}))

    evaluate(tmp_path / "a", "--model", run, "--task", "text-classification").refused(f"--{flag}")
    train(run, "--resume", "--max_steps", 2).refused(f"--{flag}")
    evaluate(tmp_path / "b", "--model", run / "model", "--eval_data", config["eval_data"]).ok()
    assert not (tmp_path / "marker").exists()


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("name", ["named_state.pickle", ".metadata"])
def test_a_checkpoint_calls_no_function(line, stopped, tmp_path, name):
    checkpoint = stopped / "checkpoints/step-2"
    (checkpoint / name).write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "marker"))))
    state = json.loads((checkpoint / "state.json").read_text())
    state["files"][name] = checksum(checkpoint / name)
    state["checksum"] = checksum_of({key: state[key] for key in state.keys() - {"format", "checksum"}})
    (checkpoint / "state.json").write_text(json.dumps(state))
    train(stopped, *line).refused(name, "mkdir")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("call", [Calls(eval, "1"), Calls(getattr, "", "upper"), Calls(Path.cwd)])
def test_only_plain_values_are_unpickled(call):
    plain = {"best": [1, 2.5, None], "seen": {"a"}, "folder": Path("runs")}
    assert unpickle(pickle.dumps(plain), "it") == plain
    with pytest.raises(UserError, match="without running code"):
        unpickle(pickle.dumps(call), "it")


@pytest.mark.parametrize("name", [*BUILT_IN, "lora", "adapters", "translation-example"])
def test_the_model_and_the_report_name_no_local_folder(tiny, tmp_path, name):
    run = train(tmp_path / "run", *tiny.job(name), "--max_steps", 1).ok()
    scored = evaluate(tmp_path / "out", "--model", run.folder).ok()
    shared = [*(run.folder / "model").iterdir(), run.folder / "report.html", scored.folder / "report.html"]
    for folder in (tmp_path.parent, tiny.folder.parent, Path(__file__).parents[3]):
        assert not [file.name for file in shared if f"{folder}/".encode() in file.read_bytes()]


def test_an_adapter_finds_its_local_base_after_a_move(tiny, stranger, tmp_path, monkeypatch):
    needs("chat")
    base = shutil.copytree(tiny.model("llama"), tmp_path / "work/base")
    run = train(tmp_path / "work/run", *tiny.job("lora"), "--model", base, "--max_steps", 1).ok()
    held = ["--eval_data", tiny.data("chat", 7, 1)]
    alone = shutil.copytree(run.folder / "model", tmp_path / "elsewhere/deeper/model")
    assert evaluate(tmp_path / "a", "--model", alone, *held).ok().metrics["loss"] == run.metrics["loss"]
    both = shutil.copytree(tmp_path / "work", tmp_path / "moved") / "run/model"
    assert_same_predictions(evaluate(tmp_path / "b", "--model", both, *held, **stranger).ok(), run)
    assert loaded_by_card(both, monkeypatch)["model"].peft_config
