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
from torch import nn
from torch.optim import Optimizer

from evenstep import storage
from evenstep.config import Config
from evenstep.data.global_batches import GlobalBatch
from evenstep.data.splits import Split
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import on_main
from evenstep.distributed.process import same_launch
from evenstep.errors import Stopped, UserError
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.overview import show_end
from evenstep.reporting.terminal import describe_metrics
from evenstep.run_folder.checkpoints import Checkpoints, newest_whole, verified
from evenstep.run_folder.creating import lock, make_folder, refuse_if_taken
from evenstep.run_folder.log import Log, tracker_names
from evenstep.run_folder.named_state import is_schedule, take_apart
from evenstep.run_folder.progress import Progress
from evenstep.run_folder.results import Result, merge_adapters, save_model, versions, write_results
from evenstep.run_folder.resuming import compare_runs, describe_correction
from evenstep.tasks.base import Task
from evenstep.tasks.shared.model_files import ADAPTER_CONFIG

logger = logging.getLogger(__name__)


def refuse_to_overwrite(config: Config, accelerator: Accelerator) -> None:
    """Called before the slow work. The folder is checked again once it is locked."""
    on_main(accelerator, lambda: refuse_unless_resuming(config))
    on_main(accelerator, lambda: tracker_names(config))


def refuse_unless_resuming(config: Config) -> None:
    if not (config.resume and storage.read_run_config(Path(config.output_dir or ""))):
        refuse_if_taken(config.output_dir, "Continue it with --resume, or choose another --output_dir.")


def write_flags(folder: Path, flags: dict[str, Any]) -> None:
    storage.write_whole(folder / "config.yaml", yaml.safe_dump(flags, sort_keys=False, allow_unicode=True))


class RunFolder:
    def __init__(
        self,
        task: Task,
        train: Split,
        held_out: Split | None,
        module: nn.Module,
        state: dict,
        backend: Backend,
    ) -> None:
        self.task, self.config, self.accelerator = task, task.config, backend.accelerator
        splits = {"training": train, "evaluation": held_out}
        self.summary: dict[str, Any] = {
            "format": storage.FORMAT,
            "finished": False,
            "steps": train.total_steps(task.config),
            "data": {role: s and {"rows": len(s.rows), "digest": s.digest} for role, s in splits.items()},
            "rows_version": task.rows_version,
            "versions": versions(),
            "model_commit": task.model_commit,
            "surveyed": task.surveyed,
            "state": task.state_to_save(),
        }
        """What run.json holds."""
        self.checkpoints = Checkpoints(Path(), module, state, backend)
        pickle.dumps(take_apart(self.checkpoints.parts(), module)[0])  # fail now, and not at the first save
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
        folder = make_folder(config.output_dir, config.task.rpartition(":")[2].lower())
        self.to_close.callback(lock(folder).release)
        refuse_unless_resuming(config)
        earlier, summary = storage.read_run_config(folder), storage.read_if_there(folder / "run.json")
        finished = bool(earlier and summary["finished"])
        if finished or (earlier and storage.saved_steps(folder / "checkpoints")):
            if growth := compare_runs(config, self.summary, earlier, summary):
                logger.warning(f"The run grows from {growth}, so the learning-rate schedule is recomputed.")
            elif finished:
                if config.merge_lora and (folder / "model" / ADAPTER_CONFIG).exists():
                    merge_adapters(folder, self.task, self.summary["data"])
                    write_flags(folder, earlier | {"merge_lora": True})
                    logger.info(f"Merged the adapters into {folder / 'model'}, and kept them in adapter/.")
                logger.info(f"{folder} is finished. To go on, raise --max_steps or --num_train_epochs.")
                return folder, True, None
        found = newest_whole(folder / "checkpoints") if config.resume else None
        if finished and not found:
            raise UserError(f"{folder} has no checkpoint to go on from. Start anew with --model {folder}.")
        if found and (correction := describe_correction(self.summary, summary)):
            logger.warning(correction)
        if config.resume and not found:
            logger.info(f"No checkpoint in {folder}: starting from the beginning.")
        self.summary["id"] = summary.get("id") or uuid.uuid4().hex
        storage.write_json(folder / "run.json", self.summary)
        write_flags(folder, config.flat() | {"output_dir": str(folder.absolute())})
        step = found["progress"]["step"] if found else 0
        self.log = Log(folder, self.summary["id"], step, config, self.accelerator)
        self.to_close.callback(self.log.close)
        return folder, False, found

    def resume(self) -> Progress:
        """Load the newest checkpoint, if there is one, into the module and the named state."""
        if not self.found:
            return Progress()
        progress = self.checkpoints.load(self.found)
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
        self.checkpoints.save(progress, keep=self.config.save_total_limit)
        self.saved_at = time.monotonic()

    def stopped_by(self, number: int, step: int) -> Stopped:
        return Stopped(
            f"Stopped by {signal.Signals(number).name} after step {step}, saved. To go on:\n"
            f"  {same_launch('train', '--resume', '--output_dir', str(self.folder))}",
            status=128 + number,
        )

    def load_best(self, progress: Progress) -> bool:
        """Load the best step's weights, and named state such as an EMA. False if they are damaged."""
        best = progress.best_step or 0

        def is_whole() -> bool:
            try:
                return bool(verified(self.checkpoints.path(best)))
            except ValueError as damage:
                logger.warning(f"The best checkpoint is damaged ({damage}). Keeping the last model.")
                return False

        if whole := on_main(self.accelerator, is_whole):
            logger.info(f"Keeping the best model, from step {best}.")
            self.checkpoints.load_weights(best)
            parts = {n: p for n, p in self.checkpoints.parts().items() if not isinstance(p, Optimizer)}
            self.checkpoints.load_named(best, {n: p for n, p in parts.items() if not is_schedule(p)})
        return whole

    def finish(self, module: Any, evaluation: Evaluation | None) -> None:
        """Write the model and the results. `module` is whole, as `backend.whole` gives it."""
        metrics = evaluation.metrics if evaluation else {}
        if self.log:
            save_model(self.folder / "model", self.task, module.model, metrics, self.summary["data"])
            written = write_results(self.folder, self.task, evaluation, self.log.entries)
            storage.write_json(self.folder / "run.json", self.summary | {"finished": True})
            show_end(metrics, self.folder, ["model/", *written, "log.jsonl"], trained=True)

    def result(self) -> Result:
        return on_main(self.accelerator, lambda: Result.of(self.folder))
