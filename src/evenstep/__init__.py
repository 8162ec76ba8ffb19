"""evenstep: the hardware changes how long a run takes, not what it computes.

The names below, `evenstep.train.main`, `evenstep.eval.main` and the flags are the public surface.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Column", "Example", "Row", "Source", "Task", "UserError", "gather_mean", "option"]

# evenstep.train and evenstep.eval are the two scripts at the root of a checkout. A wheel has them here.
if not Path(__file__).with_name("train.py").exists():
    __path__.append(str(Path(__file__).parents[2]))

if TYPE_CHECKING:
    from evenstep.config import option
    from evenstep.distributed.gathering import gather_mean
    from evenstep.errors import UserError
    from evenstep.readers import Column, Row, Source
    from evenstep.tasks.base import Example, Task

_HOMES = ("config", "errors", "readers", "distributed.gathering", "tasks.base")  # the lightest first


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help doesn't wait for torch.
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"evenstep.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
