"""A copy of the checkout, for tests that edit it as a user would."""

import re
import shutil
import subprocess

from tests.support.launch import ROOT

NOT_COPIED = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "runs", "build", "dist")


def copy_checkout(folder):
    return shutil.copytree(ROOT, folder, ignore=NOT_COPIED)


def block_under(title, kind):
    """The first code block of this kind under a heading of docs/editing.md."""
    section = (ROOT / "docs/editing.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.search(rf"```{kind}\n(.*?)```", section, re.DOTALL)[1]


def edited_checkout(folder, *titles):
    """A copy with the diffs under these headings applied."""
    copy_checkout(folder)
    for title in titles:
        subprocess.run(["git", "apply"], input=block_under(title, "diff"), text=True, cwd=folder, check=True)
    return folder


def replace_in(path, old, new):
    assert path.read_text().count(old) == 1, old
    path.write_text(path.read_text().replace(old, new))


def loaded_by_card(folder, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names
