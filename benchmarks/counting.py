"""Runs a script, counts the Python calls of one training step and the operations of the next, and ends."""

import itertools
import os
import runpy
import sys
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode


class Counting(TorchDispatchMode):
    """The operations that compute something. A view launches no kernel."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **kwargs or {})


def after_a_step(*_: Any) -> None:
    step = next(steps)
    sys.setprofile((lambda frame, event, _: event == "call" and next(calls)) if step == 3 else None)
    if step == 4:
        operations.__enter__()
    elif step == 5:
        print(f"\n{next(calls):,} | {operations.count:,}", flush=True)
        os._exit(0)


if __name__ == "__main__":
    steps, calls, operations = itertools.count(1), itertools.count(), Counting()
    register_optimizer_step_post_hook(after_a_step)
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
