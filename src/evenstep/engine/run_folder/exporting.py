"""A checkpoint as a model. It is written out as its run would write model/, and then opens as any other.

A run that starts from one keeps that folder, since the checkpoint's own run may delete the checkpoint.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate import Accelerator

from evenstep.cli.flags import make_config
from evenstep.config import Config
from evenstep.engine.data.cache import cache_folder, collecting_messages
from evenstep.engine.data.splits import load_splits
from evenstep.engine.distributed.gathering import on_main
from evenstep.engine.distributed.tensor_files import read_into
from evenstep.engine.model.building import build_on_cpu, frozen_digest, make_task
from evenstep.engine.model.module import TaskModule
from evenstep.engine.run_folder.checkpoints import fitting_tensors, verified
from evenstep.engine.run_folder.fingerprints import changed_model, model_fingerprints
from evenstep.engine.run_folder.results import save_model
from evenstep.lib import storage
from evenstep.lib.errors import UserError, listing
from evenstep.lib.stored_runs import is_checkpoint, read_summary, run_around, run_of, stands_for_checkpoint

logger = logging.getLogger(__name__)

EXPORTS = "from_checkpoints"


def flags_to_export(config: Config) -> dict[str, str]:
    models = config.flat(lambda flag: flag.is_model)
    wanted = (flag for flag, model in models.items() if model and model not in config.exported)
    return {flag: models[flag] for flag in wanted if stands_for_checkpoint(models[flag])}


def kept_exports(run: Path) -> dict[str, str]:
    """As `Config.exported`, for the checkpoints that this run began from."""
    summary = read_summary(run) if (run / EXPORTS).is_dir() else {}
    return {summary["flags"][flag]: str(run.absolute() / EXPORTS / flag) for flag in summary.get(EXPORTS, ())}


def export_checkpoints(config: Config, folder: Path) -> dict[str, str]:
    """For each flag that stands for a checkpoint, write a model into `folder`. Returns `Config.exported`."""
    exported = dict(config.exported)
    for flag, model in flags_to_export(config).items():
        target = folder.absolute() / EXPORTS / flag
        target.parent.mkdir(parents=True, exist_ok=True)
        with storage.written_aside(target) as partial:
            export(model, config, partial, target)
        exported[model] = str(target)
    return exported


@contextmanager
def checkpoints_as_models(config: Config, accelerator: Accelerator | None = None) -> Iterator[None]:
    """For a job without a run folder: the models lie in the cache until it ends."""
    if config.resume or not config.trains:
        config.exported = kept_exports(run_around(config.output_dir if config.resume else config.model))
    if not on_main(accelerator, lambda: flags_to_export(config)):
        yield
        return
    with TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
        exported = on_main(accelerator, lambda: export_checkpoints(config, Path(folder)))
        is_seen = all(Path(path).exists() for path in exported.values())  # machines may not share a cache
        config.exported = exported if is_seen else export_checkpoints(config, Path(folder))
        yield


def export(model: str, asking: Config, folder: Path, final: Path) -> None:
    if not (summary := read_summary(run := run_of(model))):
        raise UserError(f"{model} is a checkpoint without its run. Put it back into the run's folder.")
    config = config_of_run(run, summary, asking)
    with collecting_messages():
        task = make_task(config)
        task.state = summary.get("surveyed", {}) | task.state
        # The data may shape the model, as added tokens do. If it is gone, the weights show what is amiss.
        with suppress(*([UserError] if "surveyed" in summary else [])):
            load_splits(task, config)
        module = build_on_cpu(task, config, with_companion=False)
    module.frozen_digest = frozen_digest(module)
    now = model_fingerprints(module, config)
    if changes := changed_model(summary.get("made_from", now), now):
        raise UserError(f"{model} holds only the trained weights, and {changes[0]}. Put the original back.")
    logger.info(f"Taking the model from {load_newest(module, model)}.")
    whole = {"id": "", "columns": config.trained_on} | summary | {"made_from": now}
    save_model(folder, final, task, config, module.model, {}, whole)


def config_of_run(run: Path, summary: dict[str, Any], asking: Config) -> Config:
    """As for --resume. The command consents to the run's code as far as it names that itself."""
    flags: dict[str, Any] = {"resume": True, "output_dir": str(run), "metrics": ["accuracy"]}
    flags |= {"trust_remote_code": True} if asking.trust_remote_code else {}
    is_same_task = Path(asking.task).name == Path(summary["flags"].get("task", "")).name
    flags |= {"task": asking.task} if is_same_task else {}
    config = make_config("train", flags, lambda parser: flags, asking.task_class if is_same_task else None)
    config.metrics, config.resumed, config.exported = None, summary, kept_exports(run)
    config.precision = summary.get("precision", "no")  # so that frozen weights take no more memory than then
    return config


def load_newest(module: TaskModule, model: str) -> Path:
    """A live run may delete a checkpoint while it is read, but only once it has a newer one."""
    folder, tried = run_of(model) / "checkpoints", set()
    while True:
        names = [f"step-{step}" for step in storage.saved_steps(folder)]
        path = Path(model) if is_checkpoint(Path(model)) or not names else folder / names[0]
        choice = f"The run has {listing(names, 5)}: give one as --model {folder}/step-N."
        if path in tried:
            raise UserError(
                f"{path} doesn't exist. A run keeps only --save_total_limit checkpoints. {choice}"
            )
        try:
            verified(path)
            read_into(fitting_tensors(module, path), path)
        except Exception as error:
            if path.is_dir() and isinstance(error, ValueError):
                raise UserError(f"{path} is damaged ({error}). {choice}") from error
            if path.is_dir():
                raise
        if path.is_dir():  # it is renamed before its files are emptied
            return path
        tried.add(path)
