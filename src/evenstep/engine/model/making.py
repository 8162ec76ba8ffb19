"""Making the task of a job, with the state that its model or its run has stored."""

from pathlib import Path

from accelerate import Accelerator

from evenstep.cli.task_classes import task_class
from evenstep.config import Config
from evenstep.engine.distributed.gathering import from_everyone
from evenstep.lib import migration, storage
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import extensions_of
from evenstep.lib.flag_reads import WatchedConfig, unread_flags
from evenstep.lib.stored_runs import read_summary
from evenstep.task import Task


def make_task(config: Config) -> Task:
    notes = storage.read_model_notes(config.model, config.revision)
    config.trained_on, folder = notes.get("columns") or {}, Path(config.output_dir or "")
    if config.resume and storage.saved_steps(folder / "checkpoints"):
        config.resumed = read_summary(folder)
    if config.resumed or (config.resume and (folder / "model").exists()):
        config.rules = migration.rules_of(read_summary(folder))
    elif "eval_data" in config.inherited and not config.resume:  # eval.py, on the run's own rows
        config.rules = migration.rules_of(read_summary(Path(str(config.model))))

    task = (config.task_class or task_class(config.task))(WatchedConfig(config))
    task.state = (config.resumed or notes).get("state", {})
    if config.lora and extensions_of(task).lora_task_type is None:
        raise UserError(f"--lora is for the built-in tasks, not for {config.task}: leave it out.")
    return task


def refuse_unread_flags(task: Task, config: Config, accelerator: Accelerator | None = None) -> None:
    """Once the task has made its data and its model, and has run them."""
    # `fit` may be what reads a flag, and it runs only on the main process of a new run.
    unread = from_everyone(accelerator, unread_flags(config, extensions_of(task).flags_to_read))[0]
    for flag in unread:
        if flag not in config.inherited and getattr(config, flag) != config.resumed.get("flags", {}).get(
            flag
        ):
            raise UserError(f"--{flag} does nothing, unless the task's `datasets` reads self.config.{flag}.")
