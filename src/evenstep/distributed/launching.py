"""Makes the Accelerator, and refuses a launch that would silently be something else."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    is_torch_xla_available,
)

from evenstep.config import Config
from evenstep.distributed.process import has_peers, is_on, local_processes, set_by_launcher
from evenstep.errors import UserError
from evenstep.fast.host import keep_freed_memory, usable_cores

logger = logging.getLogger(__name__)

UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor and context parallelism",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker's distributed library",
}


@contextmanager
def started(config: Config) -> Iterator[Accelerator]:
    """An Accelerator for one job. Afterwards another can be made, as in the next cell of a notebook."""
    try:
        accelerator = make_accelerator(config)
        yield accelerator
        # Not in the `finally`: after an error, waiting for the others would hang and hide it.
        accelerator.wait_for_everyone()
        accelerator.end_training()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def make_accelerator(config: Config) -> Accelerator:
    for variable, name in UNSUPPORTED.items():
        if is_on(variable):
            raise UserError(f"{name} is not supported. To shard a model, use accelerate_configs/fsdp.yaml.")
    on_xla = is_torch_xla_available()
    on_cpu = not on_xla and (is_on("ACCELERATE_USE_CPU") or not has_usable_accelerator())
    precision = choose_precision(config, on_xla)
    if on_cpu:
        share_cores()
        keep_freed_memory()
    if config.tf32:
        torch.set_float32_matmul_precision("high")

    accelerator = Accelerator(
        cpu=on_cpu,  # without it, each CPU process would take itself for the only one
        mixed_precision="no" if on_xla else precision,
        # Given outright, since the launcher's environment could otherwise rescale `backward`.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=config.ddp_timeout)),
            # Looking for unused parameters also keeps DDP from reordering its sums after the first step,
            # which a resumed run would not repeat. Without the broadcast, a forward pass needs no peer.
            DistributedDataParallelKwargs(
                find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
            ),
        ],
    )
    if on_cpu and precision == "fp16":  # Accelerate makes no working scaler for a CPU
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    refuse_substitutes(accelerator)
    return accelerator


def has_usable_accelerator() -> bool:
    # Apple's GPU has no collectives, so several processes on a Mac are CPU processes.
    return torch.accelerator.is_available() and not (has_peers() and torch.backends.mps.is_available())


def choose_precision(config: Config, on_xla: bool) -> str:
    # On a TPU the launcher's bf16 turns every float32 into bf16, weights and counters included.
    if on_xla and "1" in [os.environ.pop(name, None) for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")]:
        config.mixed_precision = config.mixed_precision or "bf16"
    precision = config.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in (("no", "bf16") if on_xla else ("no", "bf16", "fp16")):
        raise UserError(f"Mixed precision {precision} is not supported here. Use --mixed_precision bf16.")
    if on_xla and precision == "bf16":
        config.mixed_precision = "bf16"  # for the XLA backend, which autocasts by itself
    return precision


def share_cores() -> None:
    """The launchers give each process one thread, which suits GPUs. A user's own setting is kept."""
    if "OMP_NUM_THREADS" not in os.environ or set_by_launcher("OMP_NUM_THREADS"):
        neighbours = local_processes()
        if neighbours > 1 or os.environ.get("OMP_NUM_THREADS") == "1":
            threads = max(1, usable_cores() // neighbours)
            os.environ["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)


def refuse_substitutes(accelerator: Accelerator) -> None:
    asked = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.distributed_type != DistributedType.XLA and asked > accelerator.num_processes:
        raise UserError(
            f"{asked} processes were started but did not join one group, so each would train its own copy. "
            "Start them with accelerate launch and a file from accelerate_configs/."
        )
    # The one-process launcher sets both of these only when it was asked for more than one.
    alone = "WORLD_SIZE" not in os.environ and accelerator.num_processes == 1
    if alone and set_by_launcher("ACCELERATE_USE_CPU") and set_by_launcher("MASTER_ADDR"):
        raise UserError(
            "Several processes were asked for, but this way of launching starts only one. For CPU "
            "processes add --config_file accelerate_configs/multi_cpu.yaml; for GPUs, multi_gpu.yaml."
        )
    if is_on("ACCELERATE_USE_FSDP"):
        if accelerator.distributed_type != DistributedType.FSDP:
            raise UserError(
                f"FSDP needs GPUs, and on {accelerator.device.type} Accelerate would silently leave the "
                "model unsharded. Use accelerate_configs/multi_cpu.yaml or tpu.yaml."
            )
        if not accelerator.is_fsdp2:
            raise UserError(
                "FSDP1 is not supported. Set fsdp_version: 2, as accelerate_configs/fsdp.yaml does."
            )
    local = local_processes()
    if accelerator.device.type == "cuda" and 1 < local < torch.cuda.device_count():
        logger.warning(f"Using {local} of {torch.cuda.device_count()} GPUs: --num_processes sets how many.")
