"""What the launcher asked for, and the backend for it. What Accelerate would silently change is refused."""

import atexit
import logging
import os
import shutil
from contextlib import ExitStack
from datetime import timedelta
from typing import Self

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import InitProcessGroupKwargs, is_torch_xla_available, patch_environment

from evenstep.config import Config
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.fsdp import Fsdp
from evenstep.engine.distributed.settings import cuda_settings, dividing_cores, restoring_transformers
from evenstep.lib.errors import UserError
from evenstep.lib.host import keeping_freed_memory
from evenstep.lib.process import has_peers, is_on, local_processes, set_by_launcher
from evenstep.lib.terminal import show_messages

logger = logging.getLogger(__name__)

UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor and context parallelism",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker's distributed library",
}
MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")  # Accelerate reads these


class Launch:
    """One job's settings for `Accelerator(...)`. Afterwards another can run, as in a notebook's next cell."""

    def __init__(self, config: Config) -> None:
        for variable, name in UNSUPPORTED.items():
            if is_on(variable):
                raise UserError(f"{name} is not supported. To shard, use accelerate_configs/fsdp.yaml.")
        refuse_separate_copies()
        self.config, self.on_xla = config, is_torch_xla_available()
        self.on_cpu = not self.on_xla and (is_on("ACCELERATE_USE_CPU") or not has_usable_accelerator())
        self.precision = choose_precision(config, self.on_xla)
        self.mixed_precision = "no" if self.on_xla else self.precision  # the XLA backend autocasts by itself
        self.timeout = InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=config.ddp_timeout))

    def __enter__(self) -> Self:
        """All that is set for the whole process is put back at the end."""
        self.to_undo = ExitStack()
        self.divides_cores = self.to_undo.enter_context(dividing_cores())
        self.to_undo.enter_context(cuda_settings(self.config.tf32))
        self.to_undo.enter_context(restoring_transformers())
        if self.on_cpu:
            self.to_undo.enter_context(keeping_freed_memory())
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        with self.to_undo:
            self.to_undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
            self.to_undo.callback(GradientState._reset_state)
            if error is None:  # after an error, waiting for the others would hang and hide it
                self.accelerator.wait_for_everyone()
                self.accelerator.free_memory()  # gloo can deadlock if DDP outlives the process group
                atexit.register(leave_group)

    def backend_for(self, accelerator: Accelerator) -> Backend:
        self.accelerator, config = accelerator, self.config
        show_messages(accelerator.is_main_process)
        refuse_substitutes(accelerator)
        warn_of_unused_gpus(accelerator)
        if self.on_cpu and accelerator.mixed_precision == "fp16":  # Accelerate has no scaler for a CPU
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
        if self.on_xla and accelerator.mixed_precision != "no":
            raise UserError("On a TPU, Accelerate's bf16 rounds the weights too. Use --mixed_precision bf16.")
        config.precision = self.precision if self.on_xla else accelerator.mixed_precision
        if accelerator.distributed_type == DistributedType.XLA:
            from evenstep.engine.distributed.xla import Xla, xla_settings

            self.to_undo.enter_context(xla_settings(in_float32=config.precision == "no" and not config.tf32))
            backend: Backend = Xla(accelerator, config.precision)
        else:
            kind = Fsdp if accelerator.distributed_type == DistributedType.FSDP else Backend
            backend = kind(accelerator, config.precision)
        # Accelerate has read this. transformers would leave the other processes zeros to probe.
        self.to_undo.enter_context(patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING=False))
        config.is_sent_weights = backend.is_sent_weights
        backend.divides_cores = self.divides_cores and self.on_cpu
        if accelerator.device.type == "cuda":
            advise_on_precision(backend.precision, config.tf32)
        if config.balance == "speed" and backend.lockstep:
            raise UserError(
                f"--balance speed can't work under {backend.name}, whose processes run every layer together. "
                "Use --balance even."
            )
        if config.torch_compile and backend.fixed_shapes:
            raise UserError("A TPU compiles the model by itself: leave out --torch_compile.")
        return backend


def leave_group() -> None:
    """Only at the exit: under a launcher, a second group would find the first one's addresses."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def has_usable_accelerator() -> bool:
    # Apple's GPU has no collectives, so several processes on a Mac are CPU processes.
    return torch.accelerator.is_available() and not (has_peers() and torch.backends.mps.is_available())


def choose_precision(config: Config, on_xla: bool) -> str:
    # On a TPU the launcher's bf16 turns every float32 into bf16, weights and counters included.
    all_bf16 = "1" in [os.environ.pop(f"XLA_{kind}_BF16", None) for kind in ("USE", "DOWNCAST") if on_xla]
    launched = "bf16" if all_bf16 else os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    precision = config.mixed_precision or launched
    if precision not in (("no", "bf16") if on_xla else ("no", "bf16", "fp16")):
        raise UserError(f"Mixed precision {precision} is not supported here. Use --mixed_precision bf16.")
    return precision


def refuse_separate_copies() -> None:
    """srun and mpirun start processes, but don't tell them where to meet."""
    env = os.environ
    several = [name for name in (*MPI_SIZES, "SLURM_NTASKS") if int(env.get(name, 1)) > 1]
    will_join = "WORLD_SIZE" in env or ("MASTER_ADDR" in env and set(several) & set(MPI_SIZES))
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if several and not will_join and not is_batch_script:
        raise UserError(
            f"{several[0]} says that {env[several[0]]} processes were started, and each would train its own "
            "copy. Start one accelerate launch on each machine, as slurm/train.sbatch does. If this process "
            f"is meant to run alone, set {several[0]}=1."
        )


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
            raise UserError("FSDP1 is refused. Set fsdp_version: 2, as in accelerate_configs/fsdp.yaml.")


def advise_on_precision(precision: str, tf32: bool) -> None:
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        logger.warning("This GPU only emulates bf16, which is slow. Use --mixed_precision fp16.")
    elif precision == "no" and has_bf16 and not tf32:
        logger.info("This GPU is much faster with --mixed_precision bf16, which rounds more than float32.")


def warn_of_unused_gpus(accelerator: Accelerator) -> None:
    device, local = accelerator.device.type, local_processes()
    if device == "cuda" and 1 < local < torch.cuda.device_count():
        logger.warning(f"Using {local} of {torch.cuda.device_count()} GPUs: --num_processes sets how many.")
    cpu_was_asked_for = is_on("ACCELERATE_USE_CPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device == "cpu" and not cpu_was_asked_for and shutil.which("nvidia-smi"):
        why = (
            f"needs a driver and a GPU for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        )
        logger.warning(
            f"This runs on the CPU, though NVIDIA's driver is installed: torch {torch.__version__} {why}. "
            "For the GPU, install a build that suits it, from pytorch.org/get-started/locally."
        )
