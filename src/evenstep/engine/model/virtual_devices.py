"""How many virtual devices a job gets. The number follows from the job, and never from the hardware."""

import math

from evenstep.cli.flags import refuse_other_splits
from evenstep.config import Config
from evenstep.engine.data.splits import Split
from evenstep.engine.model.module import TaskModule

BATCH_NORM_EXAMPLES = 32
# At most, for other causes. A virtual device can't be split to save memory, nor shared by processes.
EXAMPLES, TOKENS = 8, 4096


def settle_virtual_devices(module: TaskModule, config: Config, split: Split, *, training: bool) -> None:
    """A run stores the number, and a resumed one keeps what it had."""
    if config.virtual_devices or config.resumed:
        return
    found = [module.dependence[training], module.dependence[False]]
    if any(one.coupling for one in found):
        devices = 1
    elif any(one.batch_norm for one in found):
        devices = math.ceil(config.batch_size / BATCH_NORM_EXAMPLES)
    elif any(one.unkeyed for one in found) and not config.native_dropout:
        devices = for_unkeyed_draws(module, config, split)
    else:
        return
    config.settle(virtual_devices=devices)
    if training:
        refuse_other_splits(config, devices)


def for_unkeyed_draws(module: TaskModule, config: Config, split: Split) -> int:
    return math.ceil(config.batch_size / max(1, min(EXAMPLES, TOKENS // split.longest(module.task))))


def virtual_devices(module: TaskModule, config: Config, training: bool) -> int | None:
    """Those in effect. Dropout and BatchNorm rest in evaluation, which then needs none."""
    at_rest = module.dependence[False]
    return config.virtual_devices if training or at_rest.coupling or at_rest.unkeyed else None
