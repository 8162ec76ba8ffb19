"""What a job sets for the whole process. Each is put back, for whatever a notebook runs next."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from accelerate.utils import patch_environment
from transformers import AttentionInterface

from evenstep.lib.host import usable_cores
from evenstep.lib.process import local_processes, set_by_launcher


@contextmanager
def dividing_cores() -> Iterator[bool]:
    """The launchers give each process one thread, too few even to probe a model.

    A user's setting is kept, and then this yields False.
    """
    is_users = "OMP_NUM_THREADS" in os.environ and not set_by_launcher("OMP_NUM_THREADS")
    if is_users or (local_processes() == 1 and os.environ.get("OMP_NUM_THREADS") != "1"):
        yield not is_users
        return
    threads = max(1, usable_cores() // local_processes())
    with patch_environment(OMP_NUM_THREADS=threads), using_threads(threads):
        yield True


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def cuda_settings(tf32: bool) -> Iterator[None]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn

    def choose(cudnn_attention: bool, tf32_convolutions: bool, products: str | None) -> None:
        cuda.enable_cudnn_sdp(cudnn_attention)
        with warnings.catch_warnings(action="ignore"):  # torch 2.9 asks for settings that 2.8 lacks
            cudnn.allow_tf32 = tf32_convolutions
            if products:
                torch.set_float32_matmul_precision(products)

    with warnings.catch_warnings(action="ignore"):
        before = (
            cuda.cudnn_sdp_enabled(),
            cudnn.allow_tf32,
            torch.get_float32_matmul_precision() if tf32 else None,
        )
    # On an H100 or later, torch would prefer cuDNN's attention, which takes long to plan each new shape.
    choose(cudnn_attention=False, tf32_convolutions=tf32, products="high" if tf32 else None)
    try:
        yield
    finally:
        choose(*before)


@contextmanager
def restoring_transformers() -> Iterator[None]:
    """Packing replaces its attention, and loading a model hides its progress bars."""
    attention, shows_bars = AttentionInterface()["sdpa"], transformers.logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        AttentionInterface.register("sdpa", attention)
        if shows_bars:
            transformers.logging.enable_progress_bar()
