"""A process without a virtual device takes no part in a step: neither in the average nor in the cores.

The others then round as they would without it. That matters since a ReLU network widens the least difference.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from evenstep.lib.host import usable_cores
from evenstep.lib.process import local_processes


def average_the_busy(busy: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP."""
    gradients = bucket.buffer().div_(busy) if dist.get_rank() < busy else bucket.buffer().zero_()
    return dist.all_reduce(gradients, async_op=True).get_future().then(lambda done: done.value()[0])


@contextmanager
def with_the_idle_cores(busy: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, usable_cores() // min(busy, local_processes())))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
