"""From the flags to a task, and to its module: built on the CPU, probed, and moved to the device."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.cli.task_classes import task_class
from evenstep.config import Config
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import from_everyone, on_main
from evenstep.engine.model.batch_norm import normalize_anywhere
from evenstep.engine.model.companion import add_companion, stored_companion
from evenstep.engine.model.dependence import find_dependence
from evenstep.engine.model.measuring import check_loss_counts, try_metrics
from evenstep.engine.model.module import TaskModule
from evenstep.engine.model.virtual_devices import settle_virtual_devices
from evenstep.lib import migration, storage
from evenstep.lib.errors import UserError, listing
from evenstep.lib.extensions import Conditions, extensions_of
from evenstep.lib.flag_reads import WatchedConfig, unread_flags
from evenstep.lib.host import collecting_rarely
from evenstep.lib.layers import batch_norms, set_dropout
from evenstep.lib.probing import computing_in_float32
from evenstep.lib.process import is_on
from evenstep.lib.storage import digest, model_source, refuse_damaged_model
from evenstep.lib.stored_runs import read_summary, run_of
from evenstep.task import Data, Task

FLAG_READERS = {
    "tokenizer_name": "a TextTask, or your own code,",
    "label_smoothing_factor": "the task's `loss`, as a cross-entropy,",
    "lora_dropout": "--lora",
    "load_in_4bit": "a task around a transformers model",
}
"""Flags that only some tasks act on, and what would."""


def make_task(config: Config) -> Task:
    notes = storage.read_model_notes(config.path_of(config.model), config.revision)
    config.trained_on, folder = notes.get("columns") or {}, Path(config.output_dir or "")
    if config.resume and storage.saved_steps(folder / "checkpoints"):
        config.resumed = read_summary(folder)
    if config.resumed or (config.resume and (folder / "model").exists()):
        config.rules = migration.rules_of(config.resumed or read_summary(folder))
    elif "eval_data" in config.inherited and not config.resume:  # eval.py, on the run's own rows
        config.rules = migration.rules_of(read_summary(run_of(config.model)))

    task = (config.task_class or task_class(config.task))(WatchedConfig(config))
    task.state = (config.resumed or notes).get("state", {})
    config.companion = stored_companion(config, notes)
    if config.lora and extensions_of(task).lora_task_type is None:
        raise UserError(
            f"--lora needs a transformers model, and {config.task} builds its own. Derive the task from "
            "TextTask, or leave the flag out."
        )
    return task


def refuse_unread_flags(task: Task, config: Config, accelerator: Accelerator | None = None) -> None:
    """Once the task has made its data and its model, and has run them."""
    # `fit` may be what reads a flag, and it runs only on the main process of a new run.
    readers = FLAG_READERS | dict.fromkeys(extensions_of(task).flags_to_read, "the task's `datasets`")
    stored = config.resumed.get("flags", {})
    for flag in from_everyone(accelerator, unread_flags(config, readers))[0]:
        if flag not in config.inherited and getattr(config, flag) != stored.get(flag):
            raise UserError(f"--{flag} does nothing, unless {readers[flag]} reads self.config.{flag}.")


@collecting_rarely()
def build_module(
    task: Task, config: Config, backend: Backend, train: Split | None, held_out: Split | None
) -> TaskModule:
    """Ready for an optimizer and for `accelerator.prepare`."""
    accelerator, extensions = backend.accelerator, extensions_of(task)
    if extensions.is_quantized and (backend.sharded or backend.fixed_shapes):
        raise UserError(
            f"4-bit weights can't run {'under FSDP' if backend.sharded else 'on a TPU'}. Use one GPU or DDP, "
            "or leave out --load_in_4bit. An adapter that was trained so can be merged with --merge_lora."
        )
    module = build_on_cpu(task, config)
    split = train or held_out
    assert split
    if extensions.untrained and not train:
        raise UserError(
            f"{config.model} has no weights for {listing(extensions.untrained)}, so its scores would be "
            "random. Train it first, or check --task and --labels."
        )
    if train and accelerator.is_main_process:
        module.frozen_digest = frozen_digest(module)
    module.recomputes = config.gradient_checkpointing or is_on("FSDP_ACTIVATION_CHECKPOINTING")
    if config.fast_paths and not config.torch_compile:
        conditions = {"recomputes": module.recomputes, "fixed_shapes": backend.fixed_shapes}
        add_fast_paths(module, split, accelerator.device, **conditions)
    # Under FSDP the whole model may not fit the device, and on a TPU each probe would be compiled.
    if not (backend.sharded or backend.fixed_shapes):
        module.to(accelerator.device)
    found = find_dependence(module, config, train, held_out), module.fast_paths.outcomes
    # All processes take the first one's findings, since they must plan alike.
    module.dependence, module.fast_paths.outcomes = from_everyone(accelerator, found)[0]
    settle_virtual_devices(module, config, split, training=bool(train))
    # Where micro-batches keep to one length, a virtual device has several, which may go to any process.
    if config.virtual_devices and not (backend.lockstep or module.dependence[True].avoids_padding):
        backend.busy_processes = min(config.virtual_devices, accelerator.num_processes)
    on_main(accelerator, lambda: check_loss_counts(module, split))
    if train:
        on_main(accelerator, lambda: try_metrics(module, config, held_out))
    refuse_unread_flags(task, config, accelerator)
    if module.recomputes:
        backend.recompute_activations(module)
    if config.torch_compile:
        module.losses = torch.compile(module.losses, dynamic=False)  # type: ignore[method-assign]
    backend.place(module)
    return module


def frozen_digest(module: TaskModule) -> str | None:
    """None for a pretrained model, which is identified by its files."""
    frozen = (w.detach().cpu().float().numpy() for w in module.model.parameters() if not w.requires_grad)
    return None if extensions_of(module.task).is_pretrained else digest(list(map(digest, frozen)))


def add_fast_paths(module: TaskModule, split: Split, device: torch.device, **conditions: bool) -> None:
    def load_example() -> Data:
        return module.task.load(split.examples.data[0], None)

    given = Conditions(device.type == "cpu", load_example, device=device, **conditions)
    with computing_in_float32(module):
        module.fast_paths = extensions_of(module.task).speed_up(module.eval().model, given)


def build_on_cpu(task: Task, config: Config, *, with_companion: bool = True) -> TaskModule:
    """The weights are the same on every process, since all draw from the same seed."""
    torch.manual_seed(config.seed)
    had = list(vars(task).values())
    model = task.build_model()
    left_on_task = [
        v for v in vars(task).values() if isinstance(v, nn.Module) and not any(v is h for h in had)
    ]
    extensions_of(task).review_model(model)
    for part in model.modules():
        if isinstance(part, nn.DataParallel | DistributedDataParallel):
            raise UserError(
                f"The model is already wrapped in nn.{type(part).__name__}, which returns a loss for each "
                "GPU and fights with the launcher's processes. Return the plain model from `build_model`."
            )
    for norm in batch_norms(model):
        norm.forward = partial(normalize_anywhere, norm.forward)  # type: ignore[method-assign]
    if config.model:
        restore(task, model, Path(model_source(config.path_of(config.model))))
    freeze(model, config.freeze or ())
    if config.dropout is not None:
        set_dropout(model, config.dropout)
    module = TaskModule(task, model, partial(build_on_cpu, task, config))
    if with_companion:
        add_companion(module, config, left_on_task)
    return module


def restore(task: Task, model: nn.Module, folder: Path) -> None:
    try:
        task.restore(model, folder)
    except (OSError, RuntimeError, SafetensorError) as error:
        refuse_damaged_model(str(folder))
        raise UserError(
            f"The weights in {folder} don't fit the task's model: {' '.join(str(error).split())[:300]} "
            "Check --model, and the task's own flags."
        ) from error


def freeze(model: nn.Module, prefixes: Sequence[str]) -> None:
    """A prefix doesn't end inside a number, so `layer.1` leaves `layer.10` alone. It may omit peft's own."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for prefix in prefixes:
        start = re.compile(rf"(base_model\.model\.)?{re.escape(prefix)}(?!(?<=\d)\d)")
        if not (names := list(filter(start.match, weights))):
            known = dict.fromkeys(".".join(name.split(".")[: prefix.count(".") + 2]) for name in weights)
            raise UserError(
                f"--freeze {prefix} starts no parameter's name. They start with {listing(known)}."
            )
        for name in names:
            weights[name].requires_grad_(False)
