"""Windows, macOS, Colab's Python and Drive, each by the facts in which it differs from this machine."""

import os
import pickle
import shlex
import shutil
import stat
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from evenstep.engine.run_folder.checkpoints import checksum_of, checksums
from evenstep.lib.process import same_launch
from evenstep.lib.storage import read_versioned, write_json
from tests.support import faults
from tests.support.jobs import assert_identical_weights, needs, write_rows
from tests.support.launch import ROOT, Group, Result, run_script, shell, train


def test_the_workflows_commands_run_as_on_windows(tiny, tmp_path):
    needs("text-classification")
    job = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"]["other-systems"]
    commands = [shlex.split(step["run"])[1:] for step in job["steps"] if "name" in step]
    rows = [{"text": f"sun {n}", "label": label} for n, label in enumerate("好坏" * 5)]
    commands[0] += ["--model", tiny.model("bert"), "--train_data", write_rows(tmp_path / "rows.jsonl", rows)]
    outputs = [
        Group(run_script, str(ROOT / script), *map(str, flags), cwd=tmp_path, hooks=[faults.on_windows()])
        .wait()
        .ok()
        .output
        for script, *flags in commands
    ]
    assert r"\u597d" in outputs[0] and "step-2" in outputs[1]
    assert Result(0, "", tmp_path / "runs/ci-eval").metrics == Result(0, "", tmp_path / "runs/ci").metrics


def test_a_command_is_quoted_for_the_shell_of_the_system(monkeypatch):
    assert same_launch("eval", "--model", "my runs").endswith(" --model 'my runs'")
    monkeypatch.setattr("evenstep.lib.process.program", str)
    monkeypatch.setattr(sys, "platform", "win32")
    assert same_launch("eval", "--model", r"C:\my runs").endswith(r' --model "C:\my runs"')


@pytest.fixture(scope="module")
def flags(tiny):
    return [*tiny.job("language-model"), "--max_steps", 4, "--save_steps", 2, "--resume"]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), *flags, hooks=[partial(os.umask, 0o027)]).ok()


def test_the_weights_can_be_read_by_whoever_can_read_the_other_files(finished):
    files = [path for path in finished.folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_a_checkpoint_holds_no_pickled_path(finished):
    assert b"pathlib" not in (finished.folder / "checkpoints/step-2/.metadata").read_bytes()


@pytest.mark.parametrize(
    "named", [b"pathlib._local\nPosixPath", b"pathlib\nWindowsPath"], ids=["3.13", "Windows"]
)
def test_a_checkpoint_that_holds_another_systems_path_resumes(flags, finished, tmp_path, named):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step-4")
    write_json(folder / "run.json", read_versioned(folder / "run.json") | {"finished": False})
    checkpoint = folder / "checkpoints/step-2"
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    metadata.storage_meta = Path("as version 0.1 had it")
    pickled = pickle.dumps(metadata, protocol=2).replace(f"{Path.__module__}\nPosixPath".encode(), named)
    assert named in pickled
    (checkpoint / ".metadata").write_bytes(pickled)
    state = read_versioned(checkpoint / "state.json")
    (checkpoint / "state.json").unlink()
    state = {"progress": state["progress"], "scaler": None, "files": checksums(checkpoint)}
    write_json(checkpoint / "state.json", state | {"checksum": checksum_of(state), "format": 1})

    resumed = train(folder, *flags)
    assert_identical_weights(resumed, finished)
    assert "Resuming from" in resumed.output


def test_old_checkpoints_take_no_room_in_drives_trash_and_linked_copies_stay_whole(flags, finished, tmp_path):
    checkpoints = shutil.copytree(finished.folder, tmp_path / "run") / "checkpoints"
    (linked,), (trashed,) = (checkpoints.glob(f"step-{step}/*.distcp") for step in (2, 4))
    (tmp_path / "copy").hardlink_to(linked)
    content = linked.read_bytes()
    with trashed.open("rb") as in_the_trash:  # an open file outlives its name too
        train(tmp_path / "run", *flags, "--max_steps", 6, "--save_total_limit", 1).ok()
        assert in_the_trash.read() == b"" and not trashed.exists()
    assert (tmp_path / "copy").read_bytes() == content and not linked.exists()


def test_installing_replaces_colabs_peft_and_lora_runs_beside_its_torchao(tiny, tmp_path):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (peft,) = [one for one in map(Requirement, listed) if one.name == "peft"]
    assert not list(peft.specifier.filter(["0.20.0", "0.21.0"]))
    (tmp_path / "torchao.py").touch()
    (tmp_path / "torchao-0.10.0.dist-info").mkdir()
    (tmp_path / "torchao-0.10.0.dist-info/METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    hooks = [faults.replace("sys.path", [str(tmp_path), *sys.path])]
    run = train(tmp_path / "run", *tiny.job("adapters"), "--max_steps", 1, hooks=hooks).ok()
    assert "version of torchao" in run.output


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU's OpenMP")
@pytest.mark.parametrize(("users", "spins"), [([], "1000"), (["OMP_WAIT_POLICY=passive"], "0")])
def test_torchs_threads_spin_only_briefly_unless_the_user_has_chosen(users, spins):
    imports = "import evenstep.cli.parsing, torch"  # in the order of the scripts
    command = ["env", "-u", "GOMP_SPINCOUNT", *users, sys.executable, "-c", imports]
    assert f"GOMP_SPINCOUNT = '{spins}'" in shell(*command, env={"OMP_DISPLAY_ENV": "verbose"}).ok().output
