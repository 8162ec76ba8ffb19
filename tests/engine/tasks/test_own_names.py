"""A task is the user's: the engine doesn't set its attributes, take its names, or read its code."""

import importlib
import re
import sys

import pytest
from torch import nn

import evenstep
from evenstep.lib.extensions import Extensions
from evenstep.lib.layers import set_dropout
from evenstep.task import Task
from tests.support.jobs import EXACT, edit, line_job
from tests.support.launch import Group, evaluate, train

SOURCE = """
import torch
from torch import nn

from evenstep import DatasetTask


def items(count):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [(point, int(point[0] > 0)) for point in points]


class Plain(DatasetTask):
    criterion = nn.CrossEntropyLoss()

    def datasets(self):
        return items(16), items(4)

    def build_model(self):
        return nn.Linear(4, 2)


def load(config):
    return items(int(config.train_data)), items(4)


class Helper(Plain):
    def datasets(self):
        return load(self.config)


class Fitting(Plain):
    def fit(self, rows):
        return {"names": self.config.labels}


class Wide(Plain):
    def build_model(self):
        return nn.Linear(4, self.config.max_length)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("base", ["Task", "DatasetTask"])
def test_any_name_outside_the_contract_is_free(file, tmp_path, base):
    names = {name for name in vars(Extensions) if name[0] != "_"} | {
        "files",
        "packs",
        "fast_paths",
        "surveyed",
    }
    names -= set(dir(getattr(evenstep, base)))
    members = "".join(f"    {name} = ['mine']\n" for name in sorted(names))
    if base == "Task":
        flags = line_job(tmp_path)
        edit(tmp_path / "line.py", "    layouts", f"{members}    layouts")
    else:
        flags = ["--task", f"{file}:Plain", *EXACT]
        edit(file, "    criterion", f"{members}    criterion")
    run = train(tmp_path / "run", *flags).ok()
    assert evaluate(tmp_path / "out", "--model", run.folder).ok().metrics == run.metrics
    assert "['mine']" not in run.output + (run.folder / "model/README.md").read_text()


def print_what_is_set_from_outside(script, flags):
    def note(task, name, value):
        if sys._getframe(1).f_locals.get("self") is not task:
            print("set from outside:", name)
        object.__setattr__(task, name, value)

    Task.__setattr__ = note
    importlib.import_module(f"evenstep.{script}").main(flags)


@pytest.mark.parametrize("name", ["adapters", "text-classification", "coordinates-example"])
def test_the_engine_sets_only_the_state(tiny, tmp_path, name):
    job = [*tiny.job(name), *EXACT, "--output_dir", tmp_path / "run", "--resume"]
    commands = [("train", [*job, *flags]) for flags in (["--check"], ["--max_steps", 1], ["--max_steps", 2])]
    for command in (*commands, ("eval", ["--model", tmp_path / "run", "--output_dir", tmp_path / "out"])):
        output = Group(print_what_is_set_from_outside, *command).wait().ok().output
        assert set(re.findall("set from outside: (.+)", output)) == {"state"}


def test_a_data_flag_counts_as_read_wherever_the_task_reads_it(file, tmp_path):
    assert "9 to train" in train(tmp_path / "a", "--task", f"{file}:Helper", "--train_data", 9).ok().output
    assert len(train(tmp_path / "b", "--task", f"{file}:Wide", "--max_length", 5).ok().weights["bias"]) == 5
    flags = ["--task", f"{file}:Fitting", "--labels", "a", "b", "--resume"]
    for steps in (1, 2):  # a resume doesn't fit again
        train(tmp_path / "c", *flags, "--max_steps", steps, processes=2).ok()
    evaluate(tmp_path / "out", "--model", tmp_path / "c").ok()


@pytest.mark.parametrize("flags", [["--train_data", "a.csv"], ["--labels", "a", "--check"], ["--streaming"]])
def test_a_data_flag_that_a_dataset_task_never_reads_is_refused(file, tmp_path, flags):
    train(tmp_path / "run", "--task", f"{file}:Plain", *flags).refused(f"{flags[0]} does nothing")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_dropout_flag_sets_only_rates(rate):
    rates = dict.fromkeys(["dropout", "attn_pdrop", "dropout_p", "hidden_dropout_prob", "dropout2"], 0.1)
    others = {"dropout_samples": 4, "n_dropout": 2, "dropout_scale": 0.5, "dropout_start": 0}
    model = nn.Sequential(nn.Dropout(0.1))
    vars(model).update(rates | others)
    set_dropout(model, rate)
    assert {model[0].p, *(getattr(model, name) for name in rates)} == {rate}
    assert {name: getattr(model, name) for name in others} == others


def test_a_model_without_parameters_gets_one_message(file, tmp_path):
    edit(file, "nn.Linear(4, 2)", "nn.Identity()")
    train(tmp_path / "run", "--task", f"{file}:Plain", "--check").refused("no parameter to train")
