import sys
from types import SimpleNamespace

import nbformat
import pytest
import torch
from nbclient import NotebookClient

from tests.support.checkout import copy_checkout
from tests.support.jobs import EXACT, assert_same_run
from tests.support.launch import ROOT, Group, launch_from_a_notebook, shell, train

OWN_CELL = """
from evenstep import DatasetTask

class Line(DatasetTask):
    criterion = torch.nn.MSELoss()
    def datasets(self): return [(x, 2 * x) for x in torch.randn(20, 1)], None
    def build_model(self): return torch.nn.Linear(1, 1)

result = launch("train", task=Line)
print("the same again:", launch("eval", model=result.folder, task=Line).metrics == result.metrics)
"""


def read_notebook():
    return nbformat.read(ROOT / "notebooks/colab.ipynb", as_version=4)


def cell_with(notebook, text):
    (cell,) = [cell for cell in notebook.cells if text in cell.source]
    return cell


def test_the_notebook_runs_top_to_bottom_and_takes_an_edit_of_its_clone(tiny, tmp_path):
    origin, notebook = copy_checkout(tmp_path / "origin"), read_notebook()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        shell("git", *command, cwd=origin).ok()
    words = list(map(str, tiny.job("causal-lm")))
    flags = {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2])}
    cell_with(notebook, "YOUR_NAME").source += f"\nREPOSITORY, FLAGS = {str(origin)!r}, {flags}"
    edit = "with (CLONE / 'train.py').open('a') as file: file.write('print(6 * 7, __name__)')\n"
    resuming = cell_with(notebook, "resume=True)")
    resuming.source = edit + resuming.source
    notebook.cells.insert(notebook.cells.index(resuming), nbformat.v4.new_code_cell(OWN_CELL))
    client, drawn = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}), []
    process = client.process_message
    client.coalesce_streams = True  # the kernel may send the words of one print apart
    client.process_message = lambda message, *rest: drawn.append(message) or process(message, *rest)

    client.execute()
    bars = [one["content"]["data"]["text/plain"] for one in drawn if one["msg_type"] == "update_display_data"]
    assert any("Training" in bar and "loss" in bar for bar in bars) and bars[-1] == ""
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "&lt;svg" in shown and "Scored 7 examples" in shown and "is finished" in shown
    assert "the same again: True" in shown
    assert shown.count("perplexity") >= 3 and "42 evenstep.train" in shown


@pytest.mark.parametrize(("device", "chosen"), [("T4", None), ("A100", "bf16"), ("TPU", "bf16")])
def test_the_notebook_trains_in_bf16_where_that_is_native(monkeypatch, capsys, device, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device != "TPU")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=7 + bool(chosen))
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    unset, own = {}, {"mixed_precision": "no"}
    for flags in (unset, own):
        exec(cell_with(read_notebook(), "For speed").source, {"ON_A_TPU": device == "TPU", "FLAGS": flags})
    assert unset.get("mixed_precision") == chosen and own == {"mixed_precision": "no"}
    assert ("'fp16'" in capsys.readouterr().out) == (device == "T4")


def test_the_notebook_asks_for_a_restart_if_pyarrow_was_upgraded_under_it(monkeypatch):
    monkeypatch.setattr("pyarrow.__version__", "18.1.0")
    with pytest.raises(SystemExit, match="Restart"):
        exec(cell_with(read_notebook(), '"clone"').source, {"CLONE": ROOT, "sys": sys})


def test_notebook_launcher_with_two_cpu_processes(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *EXACT, "--max_steps", 3]
    argv = [str(flag) for flag in (*flags, "--output_dir", tmp_path / "two")]
    run = Group(launch_from_a_notebook, argv, 2, folder=tmp_path / "two").wait()
    assert_same_run(run, train(tmp_path / "one", *flags).ok())
    assert "2 x CPU" in run.output
