"""Every `sh` block of the README and the docs is run, in a copy of the checkout.

A `console` block needs special hardware, data of its own or an installation, and only its flags are checked.
"""

import re
import shlex
import shutil
import sys
import time

import pytest

from docs.make_flags import flag_sections
from evenstep.cli.flags import read_config
from tests.support.checkout import copy_checkout
from tests.support.jobs import BUILT_IN, MODELS, WORDS, needs
from tests.support.launch import ROOT, Group, read_lines, run_script, shell

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
QUICK = ["--max_steps", "1", "--batch_size", "2", "--max_new_tokens", "4"]


def commands(page, kind):
    blocks = re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def is_of_a_task_that_exists(words):
    """A deleted task's recipe is gone with it."""
    return not any(
        f"recipes/{task.replace('-', '_')}.yaml" in words for task in MODELS.keys() - set(BUILT_IN)
    )


@pytest.fixture
def checkout(tmp_path):
    for name in ("accelerate_configs", "examples", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("train.py", "eval.py"):
        shutil.copy(ROOT / name, tmp_path)
    reviews = [f"The {word} was {label}.,{label}\n" for word in WORDS for label in ("good", "bad")]
    (tmp_path / "my.csv").write_text("".join(["text,label\n", *reviews]))
    (tmp_path / "new.txt").write_text("Lovely soup.\nA cold and noisy room.\n")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page, "sh")], ids=lambda page: page.stem)
def test_the_commands_of_a_page_run_in_order(page, checkout):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page.read_text(), re.DOTALL):
        (checkout / name).write_text(code)
    for words in filter(is_of_a_task_that_exists, commands(page, "sh")):
        if "my.csv" in words and "--task" not in words:
            needs("text-classification")
        if "train.py" in words and "--max_steps" not in words and "--resume" not in words:
            words += QUICK
        began = time.time()
        if words[0] == "python":
            result = Group(run_script, *words[1:], cwd=checkout).wait(timeout=400)
        else:
            result = shell(*words, cwd=checkout)
        assert result.status == 0, f"{shlex.join(words)}\n{result.output}"
        made = {path.name: path for path in checkout.glob("runs/*/*") if path.stat().st_mtime > began}
        if "--check" in words:
            assert "No fault found." in result.output and not made
        elif "train.py" in words:
            assert (made["run.json"].parent / "model/evenstep.json").stat().st_mtime > began
            assert "--merge_lora" in words or read_lines(made["log.jsonl"])[0]["grad_norm"] > 0
        elif "eval.py" in words:
            assert read_lines(made["predictions.jsonl"])[0]["prediction"] is not None


def test_the_other_commands_use_flags_that_exist():
    checked = 0
    for words in (words for page in PAGES for words in commands(page, "console")):
        words = words if is_of_a_task_that_exists(words) else []
        for script in {"train.py", "eval.py"} & set(words):
            checked += bool(read_config(script.removesuffix(".py"), words[words.index(script) + 1 :]))
    assert checked >= 5


def test_every_recipe_is_run_by_a_page():
    run = {word for page in PAGES for words in commands(page, "sh") for word in words}
    assert {f"recipes/{recipe.name}" for recipe in ROOT.glob("recipes/*.yaml")} <= run


def test_the_flags_page_is_up_to_date():
    page = (ROOT / "docs/flags.md").read_text()
    assert not [section for section in flag_sections() if section not in page], "run: make docs"


def test_the_readme_quotes_train_py_as_it_is_and_explains_every_name():
    section = (ROOT / "README.md").read_text().split("### The loop")[1].split("\n## ")[0]
    _, quoted, explained = re.split("```python|```", section)
    lines, source = [line.strip() for line in quoted.strip().splitlines()], (ROOT / "train.py").read_text()
    assert len(lines) > 8 and not [line for line in lines if line not in source]
    known = {
        "or",
        "for",
        "in",
        "len",
        "sum",
        "items",
        "values",
        "math",
        "inf",
    }  # Python's, then the libraries'
    known |= {"def", "return", "str", "float"}
    known |= {"with", "backward", "clip_grad_norm_", "parameters", "step"}
    assert set(re.findall(r"[a-z_]+", quoted)) - set(re.findall(r"`-*(\w+)`", explained)) == known


def test_links_lead_to_files():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_a_built_wheel_runs_the_default_job_outside_the_checkout(tmp_path):
    needs("text-classification")
    source = copy_checkout(tmp_path / "source")
    (tmp_path / "train.py").write_text("raise SystemExit('this is not the one')")
    shell(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source).ok()
    command = ["accelerate", "launch", "-m", "evenstep.train", "--max_steps", 2]
    run = shell(*command, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}).ok()
    assert str(tmp_path / "site/evenstep/samples") in run.output and "launch -m evenstep.eval" in run.output
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
