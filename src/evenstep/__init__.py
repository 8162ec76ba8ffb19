"""evenstep: the hardware changes how long a run takes, not what it computes.

The names below, `evenstep.train.main`, `evenstep.eval.main` and the flags are the public surface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Column", "Example", "Row", "Source", "Task", "UserError", "gather_mean", "option"]

if TYPE_CHECKING:
    from evenstep.config import option
    from evenstep.data.columns import Column
    from evenstep.data.examples import Example
    from evenstep.data.source import Row, Source
    from evenstep.distributed.gathering import gather_mean
    from evenstep.errors import UserError
    from evenstep.tasks.base import Task

_HOMES = {
    "Column": "data.columns",
    "Example": "data.examples",
    "Row": "data.source",
    "Source": "data.source",
    "Task": "tasks.base",
    "UserError": "errors",
    "gather_mean": "distributed.gathering",
    "option": "config",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help doesn't wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
