"""A copy of the checkout, for tests that edit it as a user would."""

import re
import shutil

from tests.support.launch import ROOT

NOT_COPIED = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "dist", "fixtures")


def copy_checkout(folder):
    return shutil.copytree(ROOT, folder, ignore=NOT_COPIED)


def block_under(title, kind):
    """The first code block of this kind under a heading of docs/editing.md."""
    section = (ROOT / "docs/editing.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.search(rf"```{kind}\n(.*?)```", section, re.DOTALL)[1]
