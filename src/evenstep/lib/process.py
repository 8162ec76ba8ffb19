"""One process among several: its launcher, and how it ends. Imports nothing heavy."""

import errno
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

import psutil

from evenstep.lib.errors import Stopped, UserError, is_out_of_memory, printable
from evenstep.lib.signals import requests, restoring_signals, surviving_closed_output

# Set on import, because the libraries may read them only once. A user's own value is kept.
# transformers would swap layers for kernels from the Hub, which fails on a TPU and on an offline GPU.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
# DDP's remark that find_unused_parameters found none comes from C++, which has no finer switch.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
# torch's threads wait for each other by spinning, 300 times this long. Beside a busy program, that
# keeps the core from the very thread that they wait for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

PATIENCE = 15  # seconds that other local ranks wait for local rank 0 to report, if they can't ask
TIME_TO_SAVE = 600  # seconds, for a run that was told to stop and has lost its launcher

INTERRUPTED = "Interrupted. The last checkpoint, if there is one, stands."
LOST_PEER = (
    "Another process has died, or didn't answer within --ddp_timeout. The last checkpoint, if there is one, "
    "stands: go on with --resume."
)
OUT_OF_MEMORY = (
    "Out of memory, where the step can't be split further and retried. Lower --max_micro_batch_size or "
    "--max_length, or add --gradient_checkpointing; if the weights and their optimizer don't fit, use "
    "--lora or accelerate_configs/fsdp.yaml. If it was generating, --resume with --max_new_tokens 0."
)


def local_rank() -> int:
    return max(0, int(os.environ.get("LOCAL_RANK") or os.environ.get("PJRT_LOCAL_PROCESS_RANK") or 0))


def local_processes(unless_told: int = 1) -> int:
    """How many the launcher started on this machine."""
    return int(
        os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PJRT_LOCAL_PROCESS_COUNT") or unless_told
    )


def is_first() -> bool:
    """Whether this is the main process, before there is an Accelerator to ask."""
    return local_rank() == 0 and int(os.environ.get("RANK", 0)) == 0


def has_peers() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "PJRT_LOCAL_PROCESS_COUNT"))


def is_in_a_pool() -> bool:
    """Whether this is one of several processes that Python has started, with no torchrun to watch them."""
    return has_peers() and bool(multiprocessing.parent_process()) and "TORCHELASTIC_RUN_ID" not in os.environ


def error_stream() -> TextIO:
    """When its one process fails, `accelerate launch` prints that process's stderr a second time."""
    return sys.stdout if was_launched() and not has_peers() else sys.stderr


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def set_by_launcher(variable: str) -> bool:
    """Whether a launcher put this in the environment, and not the user who started the launcher."""
    try:
        is_set = was_launched() and variable in os.environ
        return is_set and variable not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


def was_launched() -> bool:
    marks = ("TORCHELASTIC_RUN_ID", "ACCELERATE_MIXED_PRECISION", "FORK_LAUNCHED")
    return any(mark in os.environ for mark in marks)


def same_launch(script: str, *flags: str) -> str:
    """The command that runs train or eval with these flags, started the way that this process was."""
    words = [program("accelerate"), "launch"] if was_launched() else [program("python")]
    with suppress(psutil.Error, StopIteration):
        launcher = psutil.Process(os.getppid()).cmdline() if was_launched() else []
        start = next(i for i, word in enumerate(launcher) if word == "launch") + 1
        end = next(i for i in range(start, len(launcher)) if re.search(r"\.py$|^evenstep\.", launcher[i]))
        words += [word for word in launcher[start:end] if word not in ("-m", "--module")]
    in_checkout = Path(f"{script}.py").exists() and Path("src/evenstep").is_dir()
    words += [*([f"{script}.py"] if in_checkout else ["-m", f"evenstep.{script}"]), *flags]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def program(name: str) -> str:
    """With its folder if the environment isn't activated, as under `make train`."""
    own = Path(sys.executable).with_name(name)
    if not own.exists() or shutil.which(name) == str(own):
        return name
    return str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own)


def end_with_launcher() -> None:
    """Workers of a killed launcher would go on training, and writing to a folder that may be resumed."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        time.sleep(0.2)  # for a signal that was meant for both
        if requests and requests[-1].signal:  # a closed terminal ends the launcher at once
            time.sleep(TIME_TO_SAVE)
        os._exit(1)

    if was_launched():
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def clean_exit() -> Iterator[None]:
    """Turn an error into one message and an exit status, and never leave the other processes waiting."""

    def report(message: str, status: int, *, is_shared: bool = False) -> NoReturn:
        """Print once on each machine, from local rank 0 if it has the error too. Then exit."""
        if local_rank() > 0:
            restore_signals()
            time.sleep(2 if is_shared else 1 if group_store() else PATIENCE)
        if not (is_shared and local_rank() > 0) and is_first_to_fail():
            print(printable(message), file=error_stream(), flush=True)
        leave(status)

    end_with_launcher()
    with surviving_closed_output(), restoring_signals() as restore_signals:
        try:
            yield
        except UserError as error:
            report(f"Error: {error}", 2)
        except (Stopped, KeyboardInterrupt) as error:
            stop = error if isinstance(error, Stopped) else Stopped(INTERRUPTED, 128 + signal.SIGINT)
            report(str(stop), stop.status, is_shared=True)
        except Exception as error:
            if is_out_of_memory(error):
                report(f"Error: {OUT_OF_MEMORY}\n{error}", 1)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                report(f"Error: {error}. Free some space, then run again with --resume.", 1)
            if not has_peers():
                raise
            if re.search(r"gloo/transport|remote process exited", str(error)):
                report(f"Error: {LOST_PEER}\n{str(error).splitlines()[0]}", 1)
            is_first_to_fail()
            traceback.print_exc()
            leave(1)


def group_store() -> Any:
    """What the processes met through, once they have."""
    group = getattr(sys.modules.get("torch.distributed"), "group", None)
    return group and group.WORLD and group.WORLD.get_group_store()


def is_first_to_fail() -> bool:
    """On this machine. Later errors mostly repeat the first, or report that its process has died."""
    machine, attempt = (os.environ.get(name) for name in ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"))
    try:
        return (
            not (has_peers() and (store := group_store())) or store.add(f"failed {machine} {attempt}", 1) == 1
        )
    except RuntimeError:  # the store has ended with the main process
        return local_rank() == 0


def leave(status: int) -> NoReturn:
    if not has_peers():
        sys.exit(status)
    # An orderly exit can wait for ever on a collective that the others will never join.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
