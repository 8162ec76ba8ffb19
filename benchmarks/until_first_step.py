"""Runs a script until its first training step begins, then prints the time and ends."""

import os
import runpy
import sys
import threading
import time
from typing import Any


def stop_in_training(module: Any, args: Any) -> None:
    if module.training and sys.modules["torch"].is_grad_enabled():
        print(f"\n{time.time()}", flush=True)
        os._exit(0)


def watch() -> None:
    """The script imports torch by itself, so that the order of its imports counts."""
    while not hasattr(modules := sys.modules.get("torch.nn.modules.module"), "Module"):
        time.sleep(0.1)
    modules.register_module_forward_pre_hook(stop_in_training)  # type: ignore[union-attr]


if __name__ == "__main__":
    threading.Thread(target=watch, daemon=True).start()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
