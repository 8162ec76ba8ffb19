"""What the benchmarks that take turns share."""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence

SET_ON_IMPORT = ("USE_HUB_KERNELS", "GOMP_SPINCOUNT")  # by evenstep, which will set them again for itself
LEFT_OUT = (*SET_ON_IMPORT, "PYTHONDONTWRITEBYTECODE")  # pip has compiled the libraries, but not a checkout


def environment() -> dict[str, str]:
    """For a contender's process."""
    users = {name: value for name, value in os.environ.items() if name not in LEFT_OUT}
    return users | {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def last_line_of(*arguments: object) -> str:
    """Of what a new Python process prints."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.splitlines()[-1]


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
