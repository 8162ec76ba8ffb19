"""Picks the backend that an Accelerator stands for."""

from accelerate import Accelerator, DistributedType

from evenstep.config import Config
from evenstep.distributed.backend import Backend
from evenstep.errors import UserError


def backend_for(accelerator: Accelerator, config: Config) -> Backend:
    kind: type[Backend] = Backend
    if accelerator.distributed_type == DistributedType.XLA:
        from evenstep.distributed.xla import Xla

        kind = Xla
    elif accelerator.distributed_type == DistributedType.FSDP:
        from evenstep.distributed.fsdp import Fsdp

        kind = Fsdp
    if config.balance == "speed" and kind.lockstep:
        raise UserError(
            f"--balance speed can't work under {kind.name}, whose processes run every layer together. "
            "Use --balance even."
        )
    if config.torch_compile and kind.fixed_shapes:
        raise UserError(f"{kind.name} compiles the model by itself: leave out --torch_compile.")
    return kind(accelerator, config)
