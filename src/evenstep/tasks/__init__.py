"""A file for each task: token_classification.py is `--task token-classification`. Add one, or delete any.

The names below are imported on first use, so that one task doesn't import all the others.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any


def __getattr__(name: str) -> Any:
    """`TextTask`, `pad`, and each task's class."""
    if home := {"TextTask": "evenstep.bases.text", "pad": "evenstep.lib.tensors"}.get(name):
        return getattr(import_module(home), name)
    for file in iter_modules(__path__) if name[0].isupper() else ():
        if found := vars(import_module(f"{__name__}.{file.name}")).get(name):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
