"""A process without a virtual device takes no part in a step: neither in the average nor in the cores.

The others then round as they would without it. That matters since a ReLU network widens the least difference.
"""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from evenstep.engine.distributed.settings import using_threads
from evenstep.lib.host import usable_cores
from evenstep.lib.process import local_processes


def average_the_busy(busy: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP."""
    gradients = bucket.buffer().div_(busy) if dist.get_rank() < busy else bucket.buffer().zero_()
    return dist.all_reduce(gradients, async_op=True).get_future().then(lambda done: done.value()[0])


def with_the_idle_cores(busy: int) -> AbstractContextManager:
    return using_threads(max(1, usable_cores() // min(busy, local_processes())))
