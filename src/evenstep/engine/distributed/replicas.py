"""Every process must hold the same weights. Nothing but their equal updates keeps them so."""

import torch
from torch import nn

from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import from_everyone

UNLIKE_DEVICES_ROUNDING = 1e-4


@torch.no_grad()
def unlike_replicas(module: nn.Module, backend: Backend) -> list[str]:
    """The trained weights whose checksums, a sum and a norm, differ between processes. All must call it."""
    if backend.sharded or backend.accelerator.num_processes == 1:
        return []
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    own = torch.stack([torch.stack([weight.sum(), weight.norm()]) for weight in weights.values()]).cpu()
    device = backend.describe(), torch.backends.cpu.get_cpu_capability()
    devices, checksums = zip(*from_everyone(backend.accelerator, (device, own.tolist())))
    # Devices of one kind agree to the bit. Others add up in another order, also when they clip.
    rounding = 0 if len(set(devices)) == 1 else UNLIKE_DEVICES_ROUNDING
    table = torch.tensor(checksums)
    differs = (table - table[0]).abs().amax(dim=(0, 2)) > rounding * table[0].abs().amax(dim=1)
    return [name for name, is_unlike in zip(weights, differs) if is_unlike]
