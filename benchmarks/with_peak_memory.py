"""Runs a script, then prints its peak memory: the GPU's if it used one, else the resident set."""

import json
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")

    import torch

    # Not getrusage, which starts from the size of the process that started this one.
    resident = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(
        "MEASURED",
        json.dumps({"peak": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else resident}),
    )
