"""The folder of a training run. Only the main process writes to it, except for FSDP's shards."""

import logging
import math
import pickle
import signal
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml
from accelerate import Accelerator
from torch.optim import Optimizer

from evenstep import storage
from evenstep.config import Config
from evenstep.data.global_batches import GlobalBatch
from evenstep.data.overlap import save_inputs
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import on_main
from evenstep.distributed.pickles import unpickle
from evenstep.distributed.process import same_launch
from evenstep.errors import Stopped, UserError
from evenstep.migration import upgraded_progress, upgraded_summary
from evenstep.module import TaskModule
from evenstep.own_runs import claim_run
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.overview import show_end
from evenstep.reporting.terminal import describe_metrics
from evenstep.run_folder.checkpoints import Checkpoints, newest_whole, verified
from evenstep.run_folder.creating import lock, make_folder, refuse_if_taken
from evenstep.run_folder.fingerprints import fingerprints
from evenstep.run_folder.log import Log, tracker_names
from evenstep.run_folder.named_state import is_schedule, take_apart
from evenstep.run_folder.own_files import replacing_results, set_aside
from evenstep.run_folder.progress import Progress
from evenstep.run_folder.results import (
    Result,
    local_base,
    merge_adapters,
    save_model,
    versions,
    write_results,
)
from evenstep.run_folder.resuming import (
    Summary,
    growth,
    is_more_patient,
    refuse_other_run,
    warn_of_correction,
)
from evenstep.stored_runs import newest_progress
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)


def refuse_to_overwrite(config: Config, accelerator: Accelerator) -> None:
    on_main(accelerator, lambda: refuse_if_taken(config, training=True))
    on_main(accelerator, lambda: tracker_names(config))


class RunFolder:
    def __init__(
        self,
        task: Task,
        train: Split,
        held_out: Split | None,
        module: TaskModule,
        state: dict,
        backend: Backend,
    ) -> None:
        self.task, self.config, self.accelerator = task, task.config, backend.accelerator
        self.training_inputs = train.inputs
        self.summary: Summary = {
            "format": storage.FORMAT,
            "finished": False,
            "steps": train.total_steps(task.config),
            "data": {"training": train.fingerprint, "evaluation": held_out and held_out.fingerprint},
            "rows_version": task.rows_version,
            "versions": versions(),
            "precision": backend.precision,
            "model_commit": task.model_commit,
            "base": local_base(task),
            "flags": storage.as_json(task.config.flat()),
            "made_from": on_main(self.accelerator, lambda: fingerprints(module, train.examples)),
            "columns": None if task.config.older_run else task.config.trained_on,
            "surveyed": task.surveyed,
            "state": task.state_to_save(),
        }
        self.checkpoints = Checkpoints(Path(), module, state, backend)
        # State that can't be saved and loaded fails now, and not at a resume.
        unpickle(pickle.dumps(take_apart(self.checkpoints.parts(), module)[0]), "The loop's `state`")
        self.log: Log | None = None
        self.saved_at = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as self.to_close:
            self.folder, self.was_finished, self.found = on_main(self.accelerator, self._open)
            self.to_close = self.to_close.pop_all()
        self.checkpoints.folder = self.folder / "checkpoints"
        return self

    def __exit__(self, *error: object) -> None:
        self.to_close.close()

    def _open(self) -> tuple[Path, bool, dict[str, Any] | None]:
        """The folder, whether its run is already finished, and the checkpoint to go on from."""
        config = self.config
        folder = self.folder = make_folder(config.output_dir, config.task.rpartition(":")[2].lower())
        self.to_close.callback(lock(folder).release)
        refuse_if_taken(config, training=True)
        earlier, progress = upgraded_summary(folder), newest_progress(folder)
        self.summary |= {"id": earlier.get("id") or uuid.uuid4().hex, "written": earlier.get("written", {})}
        had_model = earlier.get("finished") or (folder / "model").exists()
        if had_model or storage.saved_steps(folder / "checkpoints"):
            refuse_other_run(config, self.summary, earlier, progress)
            if self._stays_finished(earlier, progress):
                return folder, True, None
            if progress.get("best_step") and not config.keeps_best:
                models = [
                    name for name in earlier["written"] if name[:6] == "model/" and (folder / name).exists()
                ]
                set_aside(folder, models, "the earlier model may be the best")
        if found := newest_whole(folder / "checkpoints"):
            found["progress"] = upgraded_progress(found["progress"], earlier)
            found["is_unchecked"] = "made_from" not in earlier
            warn_of_correction(self.summary, earlier)
        elif had_model:
            anew = f", from --model {folder}" * (folder / "model").exists()
            raise UserError(f"{folder} has no checkpoint to go on from. Start anew in another folder{anew}.")
        elif config.resume:
            logger.info(f"No checkpoint in {folder}: starting from the beginning.")
        self._write_summary(self.summary)
        save_inputs(folder, self.training_inputs)
        step = found["progress"]["step"] if found else 0
        self.log = Log(folder, self.summary["id"], step, config, self.accelerator)
        self.to_close.callback(self.log.close)
        return folder, False, found

    def _stays_finished(self, earlier: Summary, progress: dict[str, Any]) -> bool:
        """Not if it is made longer, or if its results are incomplete and a checkpoint can give them again."""
        config, folder, has_stopped = self.config, self.folder, progress.get("stopped_early")
        longer = growth(config, self.summary, earlier)
        if longer and not has_stopped:
            logger.warning(f"The run grows from {longer}, so the learning-rate schedule is recomputed.")
        goes_on = is_more_patient(config, earlier) if has_stopped else longer
        needed = [name for name in earlier["written"] if progress and not name.startswith("adapter/")]
        if goes_on or not (earlier["finished"] and all((folder / n).exists() for n in ("model", *needed))):
            return False
        if config.merge_lora and (folder / "model" / storage.ADAPTER_CONFIG).exists():
            with replacing_results(folder, earlier["written"]) as staged:
                merge_adapters(folder, staged, self.task, self.summary)
            self._write_summary(earlier | {"flags": earlier["flags"] | {"merge_lora": True}})
            logger.info(f"Merged the adapters into {folder / 'model'}, and kept them in adapter/.")
        state = "is finished: it stopped early" if has_stopped else "is finished"
        flags = "--early_stopping_patience" if has_stopped else "--max_steps or --num_train_epochs"
        logger.log(logging.WARNING if longer else logging.INFO, f"{folder} {state}. To go on, raise {flags}.")
        return True

    def _write_summary(self, summary: Summary) -> None:
        """In an order that a kill between the two files can't spoil."""
        flags = summary["flags"] | {"output_dir": str(self.folder.absolute())}
        claim_run(self.folder, summary)
        if not (self.folder / "run.json").exists():
            storage.write_json(self.folder / "run.json", summary)
        storage.write_whole(
            self.folder / "config.yaml", yaml.safe_dump(flags, sort_keys=False, allow_unicode=True)
        )
        storage.write_json(self.folder / "run.json", summary)

    def resume(self) -> Progress:
        """Load the newest checkpoint, if there is one, into the module and the named state."""
        if not self.found:
            return Progress()
        progress = self.checkpoints.load(self.found, may_lack=self.found["is_unchecked"])
        progress.update_stopping(self.config)
        logger.info(f"Resuming from {self.checkpoints.path(progress.step)}.")
        return progress

    def log_step(self, step: int, batch: GlobalBatch, values: dict[str, Any]) -> None:
        """An entry describes its own step. It is no average since the last entry."""
        entry = {"step": step, "epoch": (batch.epoch or 0) + 1, **values, "examples": len(batch.examples)}
        entry |= {"targets": batch.target_count, "tokens": int(batch.examples.lengths.sum())}
        if self.log:
            self.log.write(entry if math.isfinite(values["grad_norm"]) else entry | {"skipped": True})

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if self.log:
            self.log.write({"step": step} | {f"eval_{name}": value for name, value in metrics.items()})
        if self.config.evaluates != "no":
            logger.info(f"Step {step}: evaluation {describe_metrics(metrics)}")

    def is_time_to_save(self) -> bool:
        return 0 < self.config.save_minutes * 60 <= time.monotonic() - self.saved_at

    def save(self, progress: Progress) -> None:
        if self.log:
            self.log.sync()  # the log must never be behind a checkpoint
        self.checkpoints.save(progress, self.summary, keep=self.config.save_total_limit)
        self.saved_at = time.monotonic()

    def stopped_by(self, number: int, step: int) -> Stopped:
        return Stopped(
            f"Stopped by {signal.Signals(number).name} after step {step}, saved. To go on:\n"
            f"  {same_launch('train', '--resume', '--output_dir', str(self.folder))}",
            status=128 + number,
        )

    def load_best(self, progress: Progress) -> bool:
        """Load an earlier step that was the best, with named state such as an EMA. True if it did."""
        if (best := progress.best_step) is None or best == progress.step or not self.config.keeps_best:
            return False

        def refuse_damage() -> None:
            try:
                verified(self.checkpoints.path(best))
            except ValueError as damage:
                raise UserError(
                    f"The best checkpoint, {self.checkpoints.path(best)}, is damaged ({damage}). Restore it "
                    "from a copy, and resume. To take the last model instead, first unset "
                    f"load_best_model_at_end and early_stopping_patience in {self.folder / 'config.yaml'}."
                ) from damage

        on_main(self.accelerator, refuse_damage)
        logger.info(f"Keeping the best model, from step {best}.")
        self.checkpoints.load_weights(best)
        parts = {n: p for n, p in self.checkpoints.parts().items() if not isinstance(p, Optimizer)}
        self.checkpoints.load_named(
            best, {n: p for n, p in parts.items() if not is_schedule(p)}, may_lack=True
        )
        return True

    def finish(self, module: Any, evaluation: Evaluation | None) -> None:
        """Write the model and the results. `module` is whole, as `backend.whole` gives it."""
        if not self.log:
            return
        metrics, folder = evaluation.metrics if evaluation else {}, self.folder
        with replacing_results(folder, self.summary["written"]) as staged:
            save_model(folder, staged, self.task, module.model, metrics, self.summary)
            names = write_results(staged, folder.absolute().name, self.task, evaluation, self.log.entries)
        claim_run(folder, self.summary)
        storage.write_json(folder / "run.json", self.summary | {"finished": True})
        show_end(metrics, folder, ["model/", *names, "log.jsonl"], trained=True)

    def result(self) -> Result:
        return on_main(self.accelerator, lambda: Result.of(self.folder))
