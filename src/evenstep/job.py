"""What both scripts set up before their loop: the task, its module and its planners."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from evenstep.checkpoints import saved_steps
from evenstep.config import Config
from evenstep.data.splits import Split, make_source, read, training_splits
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone, on_main
from evenstep.distributed.process import is_on
from evenstep.errors import UserError
from evenstep.module import TaskModule, build_module
from evenstep.planning import Planner, Shapes, micro_batch_overhead
from evenstep.runs import read_if_there, read_model_notes
from evenstep.tasks import BUILT_IN, task_class
from evenstep.tasks.base import Conditions, Task, metric

logger = logging.getLogger(__name__)

FLAGS_OF_ONE_TASK = {
    "block_size": "causal-lm",
    "prefix": "seq2seq",
    "augment": "image-classification",
    "image_size": "image-classification",
}

MAX_EVAL_EXAMPLES = 256
MAX_GENERATING_EXAMPLES = 64


def make_task(config: Config) -> Task:
    task: Task = task_class(config.task)(config)
    task.state = read_model_notes(config.model).get("state", {})
    if config.resume and saved_steps(Path(config.output_dir or "") / "checkpoints"):
        # Not fitted again: a tokenizer's training, for one, need not come out the same twice.
        task.state = read_if_there(Path(config.output_dir or "") / "run.json").get("state", {})
    refuse_or_warn_of_unused_flags(config, task)
    return task


def refuse_or_warn_of_unused_flags(config: Config, task: Task) -> None:
    if config.lora and not getattr(task, "lora_task_type", None):
        raise UserError(f"--lora is for the built-in text tasks, not for {config.task}: leave it out.")
    for flag, owner in FLAGS_OF_ONE_TASK.items():
        if getattr(config, flag) and config.task in BUILT_IN and config.task != owner:
            logger.warning(f"--{flag} is for {owner}, and {config.task} ignores it.")


def load_training_data(task: Task, accelerator: Accelerator) -> tuple[Split, Split | None]:
    on_main(accelerator, lambda: load_metrics(task.config))
    rows = read(task, make_source(task, "train"))
    # A saved model's state stands: its weights were trained with that vocabulary.
    task.state = task.state or on_main(accelerator, lambda: task.fit(rows.rows))
    train, held = training_splits(task, rows)
    refuse_different_data(accelerator, train, held)
    return train, held


def load_metrics(config: Config) -> None:
    """Now, so that a mistyped name doesn't wait for the end of training."""
    for name in config.metrics or ():
        metric(name)


def refuse_different_data(accelerator: Accelerator, *splits: Split | None) -> None:
    if len(set(from_everyone(accelerator, tuple(split and split.digest for split in splits)))) > 1:
        raise UserError(
            "The processes read different data. Give every machine the same files, and seed whatever a "
            "task's `read` draws at random."
        )


@dataclass
class Job:
    config: Config
    accelerator: Accelerator
    backend: Backend
    task: Task
    module: TaskModule
    weights: tuple[int, int]
    """All weights, and those that each token is multiplied by."""

    @staticmethod
    def build(task: Task, accelerator: Accelerator, backend: Backend) -> "Job":
        config, module = task.config, build_module(task)
        if config.fast_paths and not (backend.fixed_shapes or config.torch_compile):
            recomputes = config.gradient_checkpointing or is_on("FSDP_ACTIVATION_CHECKPOINTING")
            task.speed_up(module.eval().model, Conditions(accelerator.device.type == "cpu", recomputes))
        task.packs = all(from_everyone(accelerator, task.packs))  # the planners must agree
        weights = count_weights(module)
        if config.gradient_checkpointing:
            backend.recompute_activations(module)
        if config.torch_compile:
            module.losses = torch.compile(module.losses, dynamic=False)  # type: ignore[method-assign]
        backend.place(module)
        return Job(config, accelerator, backend, task, module, weights)

    def rebuild(self) -> nn.Module:
        return build_module(self.task)

    def planner(self, split: Split, role: str, device: str) -> Planner:
        config, processes = self.config, self.accelerator.num_processes
        most = config.max_micro_batch_size or math.inf
        if role == "eval":
            most = min(most, MAX_GENERATING_EXAMPLES if self.task.generates else MAX_EVAL_EXAMPLES)
        planner = Planner(
            processes,
            overhead=micro_batch_overhead(device, *self.weights),
            max_examples=most,
            max_tokens=self.max_tokens(split, role, device),
            packed=self.task.packs and not (role == "eval" and self.task.generates),
            lockstep=self.backend.lockstep,
        )
        if (self.backend.fixed_shapes and device != "cpu") or (config.torch_compile and role == "train"):
            lengths = split.examples.lengths.tolist()
            longest = max(*lengths, (split.stream and self.task.max_length) or 1)
            size = int(min(math.ceil(config.batch_size / processes), most))
            planner.shapes = Shapes.choose(lengths, longest, size, processes)
        return planner

    def max_tokens(self, split: Split, role: str, device: str) -> float:
        """In a micro-batch. A CPU that runs out of memory is killed, without a chance to cut finer."""
        if device != "cpu":
            return math.inf if role == "train" else 16384
        if role == "train":
            return 4096
        if self.task.generates:  # each new token reads all weights, so many rows should share that
            return 2048
        # From a few examples or 512 tokens on, more at once costs memory and gains little.
        return min(2048, max(512, 4 * int(split.examples.lengths.max(initial=0))))


def count_weights(module: nn.Module) -> tuple[int, int]:
    multiplied = {
        id(weight): weight.numel()
        for part in module.modules()
        if not isinstance(part, nn.Embedding)
        for weight in part.parameters(recurse=False)
    }
    return sum(weight.numel() for weight in module.parameters()), sum(multiplied.values())
