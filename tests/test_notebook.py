import nbformat
from nbclient import NotebookClient

from tests.support.jobs import EXACT, assert_same_run
from tests.support.launch import ROOT, Group, launch_from_a_notebook, train


def test_the_notebook_runs_top_to_bottom(tiny, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/colab.ipynb", as_version=4)
    (settings,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source += f"\nFLAGS = {[str(flag) for flag in tiny.job('causal-lm')]}"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "&lt;svg" in shown and "Scored 7 examples" in shown and "is finished" in shown
    assert shown.count("perplexity") >= 3


def test_notebook_launcher_with_two_cpu_processes(tiny, tmp_path):
    flags = [*tiny.job("language-model"), *EXACT, "--max_steps", 3]
    argv = [str(flag) for flag in (*flags, "--output_dir", tmp_path / "two")]
    run = Group(launch_from_a_notebook, argv, 2, folder=tmp_path / "two").wait()
    assert_same_run(run, train(tmp_path / "one", *flags).ok())
    assert "2 x CPU" in run.output
