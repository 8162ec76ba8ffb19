"""What a run was made from is checked by --resume and by eval.py."""

import json
import shutil

import pytest
import torch
from PIL import Image

from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, edit, line_job, needs, snapshot, write_rows
from tests.support.launch import ROOT, evaluate, read_lines, train

STOP = [faults.signal_in_step(1)]


def test_eval_scores_the_runs_held_out_rows_or_refuses(finished, tmp_path):
    data, run = tmp_path / "rows.jsonl", ["--model", finished]
    rows, moved = read_lines(data), shutil.copy(data, tmp_path / "moved.jsonl")
    evaluate(tmp_path / "out", *run, "--seed", 1).refused("--seed was 42 and is now 1", "--eval_data")
    for changed in ([*rows, {"x": 5, "y": 2}], rows[::-1]):
        write_rows(data, changed)
        evaluate(tmp_path / "out", *run).refused("the data has changed", "trained on", "--eval_data")
    same = evaluate(tmp_path / "out", *run, "--train_data", moved).ok()
    assert (
        same.metrics == json.loads((finished / "metrics.json").read_text()) and "Warning" not in same.output
    )


def test_eval_names_what_has_changed_since_the_run(line, tmp_path):
    flags = [*line, "--eval_data", tmp_path / "held.jsonl", "--mixed_precision", "bf16"]
    run = train(tmp_path / "run", *flags).ok().folder
    train(run, *flags, "--max_steps", 9, hooks=[faults.signal_in_step(7)])
    assert "checkpoints/step-7" in evaluate(tmp_path / "longer", "--model", run).ok().output  # not its model/
    train(run, "--resume").ok()
    write_rows(tmp_path / "held.jsonl", [{"x": 2, "y": 1}])
    edit(tmp_path / "line.py", "torch.square", "torch.abs")
    edit(run / "config.yaml", "num_beams: 1", "num_beams: 2")
    output = evaluate(tmp_path / "out", "--model", run).ok().output
    for words in ("the data has changed", "in `line.py`", "--num_beams was 1", "precision bf16"):
        assert words in output


def test_a_changed_base_is_refused_by_a_resume_and_by_eval(tiny, tmp_path):
    job = [*tiny.job("language-model"), *EXACT, "--max_steps", 2, "--resume"]
    base = train(tmp_path / "base", *job).ok().folder
    adapted = train(tmp_path / "adapted", *job, "--model", base, "--lora").ok().folder
    for name, flags in (("lora", ["--lora"]), ("frozen", ["--freeze", "transformer.wpe"]), ("whole", [])):
        train(tmp_path / name, *job, "--model", base, *flags, hooks=STOP)
    assert "Warning" not in evaluate(tmp_path / "before", "--model", adapted).ok().output

    train(base, *job, "--max_steps", 3).ok()
    for name in ("lora", "frozen"):
        train(tmp_path / name, "--resume").refused("model that it began from", "model.safetensors")
    assert "Warning" not in train(tmp_path / "whole", "--resume").ok().output  # all its weights are its own
    evaluate(tmp_path / "after", "--model", adapted).refused("has changed since the adapter")
    shutil.rmtree(base)
    evaluate(tmp_path / "gone", "--model", adapted).refused("../base/model", "base_model_name_or_path")


def test_other_frozen_weights_in_a_task_of_ones_own_are_refused(line, tmp_path):
    frozen = f"nn.Parameter(torch.load({str(tmp_path / 'frozen.pt')!r}), requires_grad=False)"
    edit(tmp_path / "line.py", "        return model", f"        model.bias = {frozen}\n        return model")
    torch.save(torch.zeros(1), tmp_path / "frozen.pt")
    train(tmp_path / "run", *line, hooks=STOP)
    torch.save(torch.ones(1), tmp_path / "frozen.pt")
    train(tmp_path / "run", *line).refused("the frozen weights")


def test_adapters_on_random_weights_are_saved_with_them(tiny, tmp_path):
    flags = [*tiny.job("text-classification"), *EXACT, "--max_steps", 2, "--lora", "--from_scratch"]
    run = train(tmp_path / "run", *flags).ok()
    assert evaluate(tmp_path / "out", "--model", run.folder).ok().metrics == pytest.approx(
        run.metrics, rel=1e-4
    )

    as_before = [faults.replace("evenstep.bases.pretrained.Pretrained.saves_adapter", True)]
    older = train(tmp_path / "older", *flags, hooks=as_before).ok().folder
    evaluate(tmp_path / "again", "--model", older).refused("random weights", "--merge_lora")
    assert_identical_weights(train(older, "--resume", "--merge_lora"), run)


def test_images_that_were_replaced_behind_their_table_are_refused(tiny, tmp_path):
    def paint(colour):
        for name in "abc":
            Image.new("RGB", (16, 16), colour).save(tmp_path / f"{name}.png")

    (tmp_path / "table.csv").write_text("image,label\na.png,x\nb.png,y\nc.png,x\n")
    flags = ["--task", needs("image-classification"), "--model", tiny.model("vit"), "--eval_share", 0, *EXACT]
    paint("red")
    train(tmp_path / "run", *flags, "--train_data", tmp_path / "table.csv", hooks=STOP)
    paint("blue")
    train(tmp_path / "run", "--resume").refused("training data has changed")


def test_an_edited_config_is_read_as_flags_and_compared(stopped):
    config = stopped / "config.yaml"
    edit(config, "learning_rate: 0.055", "learning_rate: 1e-4")
    edit(config, "batch_size: 8", "batch_size: 4")
    train(stopped, "--resume").refused("--learning_rate was 0.055 and is now 0.0001", "--batch_size was 8")
    edit(config, "batch_size: 4", "batch_size: four")
    train(stopped, "--resume").refused("config.yaml", "batch_size")
    edit(config, "batch_size: four", "batch_size: 8")
    edit(config, "1e-4", "55e-3")
    edit(config, "max_steps: 6", "max_steps: 7")
    assert train(stopped, "--resume").ok().steps[-1]["step"] == 7


def test_an_edit_that_encodes_otherwise_is_refused_and_any_other_is_named_once(stopped, tmp_path):
    edit(tmp_path / "line.py", 'float(row["x"])', '2 * float(row["x"])')
    before = snapshot(stopped)
    train(stopped, "--resume").refused("encoded otherwise", "`line.py`", "made_from")
    assert snapshot(stopped) == before
    edit(tmp_path / "line.py", "2 * float", "1 * float")
    runs = [train(stopped, "--resume", "--max_steps", steps).ok() for steps in (6, 7)]
    assert [run.output.count("the code has changed, in `line.py`") for run in runs] == [1, 0]


@pytest.mark.parametrize("where", ["job", "elsewhere"])
def test_an_edit_of_an_imported_file_that_changes_the_examples_is_refused(tmp_path, where):
    for name in ("job", "elsewhere"):
        (tmp_path / name).mkdir()
    flags, task, helper = line_job(tmp_path / "job"), tmp_path / "job/line.py", tmp_path / where / "scales.py"
    helper.write_text("SCALE = 1")
    importing = f"import sys; sys.path.append({str(helper.parent)!r}); import scales\n"
    edit(task, "import torch\n", f"{importing}import torch\n")
    edit(task, 'float(row["x"])', 'scales.SCALE * float(row["x"])')
    train(tmp_path / "run", *flags, hooks=STOP)
    helper.write_text("SCALE = 20")
    train(tmp_path / "run", *flags).refused("encoded otherwise", "scales.py")


def test_an_edited_vocabulary_is_refused_unless_the_fingerprints_are_deleted(tiny, tmp_path):
    model = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    train(run := tmp_path / "run", *tiny.job("language-model"), *EXACT, "--model", model, hooks=STOP)
    edit(model / "tokenizer.json", '"sun"', '"moon"')
    train(run, "--resume").refused("`tokenizer.json`", "delete `made_from`")
    summary = json.loads((run / "run.json").read_text())
    del summary["made_from"]
    (run / "run.json").write_text(json.dumps(summary))
    train(run, "--resume").ok()


def test_a_project_that_is_moved_whole_resumes_without_a_word(tiny, tmp_path):
    def flags(folder):
        data = ["--train_data", folder / "images", "--model", folder / "vit", "--freeze", "vit"]
        return ["--task", needs("image-classification"), *data, *EXACT, "--max_steps", 2, "--resume"]

    shutil.copytree(tiny.data("image-classification", 11), tmp_path / "a/images")
    shutil.copytree(tiny.model("vit"), tmp_path / "a/vit")
    train(tmp_path / "a/run", *flags(tmp_path / "a"), hooks=STOP)
    (tmp_path / "a").rename(tmp_path / "b")
    output = train(tmp_path / "b/run", *flags(tmp_path / "b")).ok().output
    assert "Resuming" in output and "Warning" not in output


def test_a_run_of_format_1_that_is_made_longer_loses_no_edit(tmp_path):
    needs("causal-lm")
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "format_1")
    (folder / "finished/model/README.md").write_text("mine")
    train(folder / "finished", "--resume", "--max_steps", 5, cwd=folder).ok()
    assert (folder / "finished/kept-1/model/README.md").read_text() == "mine"
    assert not list(folder.glob("finished/kept-1/**/*.safetensors"))
    with (folder / "rows.jsonl").open("a") as rows:
        rows.write('{"text": "sun"}\n')
    evaluate(tmp_path / "out", "--model", "finished", cwd=folder).refused("the data has changed")
