"""evenstep: the hardware changes how long a run takes, not what it computes.

docs/architecture.md lists the public surface: chiefly the names below, `main`, `run` and the flags.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evenstep.lib import source_code  # noqa: F401 (it takes the digests of the code as it is now)

__version__ = "0.1.0"
__all__ = ["Column", "DatasetTask", "Example", "Row", "Source", "Task", "UserError", "gather_mean", "option"]

# evenstep.train and evenstep.eval are the two scripts at the root of a checkout. A wheel has them here.
if not Path(__file__).with_name("train.py").exists():
    __path__.append(str(Path(__file__).parents[2]))

if TYPE_CHECKING:
    from evenstep.bases.dataset_task import DatasetTask
    from evenstep.config import option
    from evenstep.engine.distributed.gathering import gather_mean
    from evenstep.lib.errors import UserError
    from evenstep.lib.readers import Column, Row, Source
    from evenstep.task import Example, Task

_HOMES = {
    "Column": "lib.readers",
    "DatasetTask": "bases.dataset_task",
    "Example": "task",
    "Row": "lib.readers",
    "Source": "lib.readers",
    "Task": "task",
    "UserError": "lib.errors",
    "gather_mean": "engine.distributed.gathering",
    "option": "config",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help doesn't wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
