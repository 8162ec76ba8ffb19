"""Making the task of a job, with the state that its model or its run has stored."""

from pathlib import Path

from evenstep.cli.task_classes import task_class
from evenstep.config import Config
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


def refuse_unread_flags(task: Task, config: Config) -> None:
    """Once the task has made its data and its model, and has run them."""
    for flag in unread_flags(config, extensions_of(task).flags_to_read):
        raise UserError(f"--{flag} does nothing, unless the task's `datasets` reads self.config.{flag}.")
