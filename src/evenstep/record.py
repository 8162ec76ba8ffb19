"""Everything that a training run writes down, and reads back to resume. Only the main process writes."""

import json
import logging
import math
import signal
import time
import uuid
from pathlib import Path
from typing import Any, NoReturn, Self

import yaml
from accelerate import Accelerator
from filelock import BaseFileLock

from evenstep import runs
from evenstep.checkpoints import Checkpoints, newest_whole, saved_steps, verified
from evenstep.config import Config
from evenstep.data.batches import GlobalBatch
from evenstep.data.splits import Split
from evenstep.distributed.gathering import on_main
from evenstep.distributed.process import same_launch
from evenstep.errors import Stopped, UserError
from evenstep.job import Job
from evenstep.progress import Progress
from evenstep.reporting.log import Log, tracker_names
from evenstep.reporting.overview import show_end
from evenstep.reporting.results import Evaluation, save_model, versions, write_results
from evenstep.reporting.terminal import describe_metrics
from evenstep.resuming import is_longer

logger = logging.getLogger(__name__)

MOST_SKIPPED = 5
MOST_SKIPPED_IN_FP16 = 20  # its loss scale starts high on purpose, and halves with each overflow


def refuse_to_overwrite(config: Config, accelerator: Accelerator) -> None:
    """Before the slow work. It is checked again once the folder is locked."""
    on_main(accelerator, lambda: refuse_if_taken(config))
    on_main(accelerator, lambda: tracker_names(config))


def refuse_if_taken(config: Config) -> None:
    if not (config.resume and runs.read_run_config(Path(config.output_dir or ""))):
        runs.refuse_if_taken(config.output_dir, "Continue it with --resume, or choose another --output_dir.")


class Record:
    def __init__(self, job: Job, optimizer: Any, train: Split, held: Split | None, steps: int | None) -> None:
        self.job, self.config, self.accelerator = job, job.config, job.accelerator
        self.optimizer = optimizer
        splits = {"training": train, "evaluation": held}
        data = {
            role: split and {"rows": len(split.rows), "digest": split.digest}
            for role, split in splits.items()
        }
        self.facts: dict[str, Any] = {
            "format": runs.FORMAT,
            "finished": False,
            "steps": steps,
            "data": data,
            "versions": versions(),
            "state": job.task.state_to_save(),
        }
        self.progress = Progress()
        self.lock: BaseFileLock | None = None
        self.log: Log | None = None
        self.saved_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self.folder, self.finished, self.found = on_main(self.accelerator, self._open)
        except BaseException:
            self.__exit__()
            raise
        self.checkpoints = Checkpoints(
            self.folder / "checkpoints", self.job.module, self.optimizer, self.job.backend
        )
        return self

    def __exit__(self, *error: object) -> None:
        if self.log:
            self.log.close()
        if self.lock:
            self.lock.release()

    def _open(self) -> tuple[Path, bool, dict[str, Any] | None]:
        """The folder, whether its run is already finished, and the checkpoint to go on from."""
        config = self.config
        folder = runs.make_folder(config.output_dir, config.task.rpartition(":")[2].lower())
        self.lock = runs.lock(folder)
        refuse_if_taken(config)
        earlier, earlier_facts = runs.read_run_config(folder), runs.read_if_there(folder / "run.json")
        found, was_finished = None, bool(earlier and earlier_facts["finished"])
        has_results = was_finished or bool(earlier and saved_steps(folder / "checkpoints"))
        if has_results and not is_longer(config, self.facts, earlier, earlier_facts) and was_finished:
            return folder, True, None
        if config.resume:
            found = newest_whole(folder / "checkpoints")
        if was_finished and not found:
            raise UserError(
                f"{folder} has no checkpoint to go on from. Start a new run with --model {folder}."
            )
        if config.resume and not found:
            logger.info(f"No checkpoint in {folder}: starting from the beginning.")
        self.facts["id"] = earlier_facts.get("id") or uuid.uuid4().hex
        runs.write_json(folder / "run.json", self.facts)
        settings = config.flat() | {"output_dir": str(folder.absolute())}
        runs.write_whole(
            folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        )
        self.log = Log(
            folder, self.facts["id"], found["progress"]["step"] if found else 0, config, self.accelerator
        )
        return folder, False, found

    def earlier_metrics(self) -> dict[str, float]:
        logger.info(
            f"The run in {self.folder} is finished. To go on, raise --max_steps or --num_train_epochs."
        )
        path = self.folder / "metrics.json"
        return on_main(self.accelerator, lambda: json.loads(path.read_text()) if path.exists() else {})

    def resume(self) -> Progress:
        if self.found:
            self.progress = self.checkpoints.load(self.found)
            logger.info(f"Resuming from {self.checkpoints.path(self.progress.step)}.")
        return self.progress

    def log_step(self, batch: GlobalBatch, measured: dict[str, Any]) -> dict[str, Any]:
        """Count the step. A logged line describes its own step, and is no average since the last one."""
        progress, examples = self.progress, batch.examples
        progress.step, progress.position = progress.step + 1, batch.position
        skipped = not math.isfinite(measured["grad_norm"])
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        line = {"step": progress.step, "epoch": (batch.epoch or 0) + 1, **measured, "examples": len(examples)}
        line |= {"targets": int(examples.targets.sum()), "tokens": int(examples.lengths.sum())}
        if skipped:
            line["skipped"] = True
            logger.warning(f"Step {progress.step} was skipped: its gradient is not finite.")
        if self.log and (
            skipped or batch.is_last or progress.step == 1 or not progress.step % self.config.logging_steps
        ):
            self.log.write(line)
        if progress.skipped_in_a_row >= (MOST_SKIPPED_IN_FP16 if self.accelerator.scaler else MOST_SKIPPED):
            raise Stopped(
                f"Error: the gradient was not finite (NaN or infinite) in {progress.skipped_in_a_row} steps "
                "in a row. None was applied or saved. Lower --learning_rate, use bf16 in place of fp16, or "
                "look for bad values with train.py --check."
            )
        return line

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        config, progress = self.config, self.progress
        if self.log:
            self.log.write(
                {"step": progress.step} | {f"eval_{name}": value for name, value in metrics.items()}
            )
        if config.eval_steps:
            logger.info(f"Step {progress.step}: evaluation {describe_metrics(metrics)}")
        if not config.keeps_best:
            return
        name = config.metric_for_best_model.removeprefix("eval_")
        if name not in (*metrics, *self.job.task.metrics, *(config.metrics or ())):
            raise UserError(f"--metric_for_best_model must be one of {', '.join(metrics)}, not {name}.")
        progress.compare(metrics.get(name), config)
        if progress.stopped_early and progress.step != self.facts["steps"]:
            logger.info(f"Stopping early: no better {name} in {progress.evaluations_since_best} evaluations.")

    def time_to_save(self) -> bool:
        return 0 < self.config.save_minutes * 60 <= time.monotonic() - self.saved_at

    def save(self) -> None:
        if self.log:
            self.log.sync()  # the log must never be behind a checkpoint
        self.checkpoints.save(self.progress, keep=self.config.save_total_limit)
        self.saved_at = time.monotonic()

    def stop(self, number: int) -> NoReturn:
        raise Stopped(
            f"Stopped by {signal.Signals(number).name} after step {self.progress.step}, saved. To go on:\n"
            f"  {same_launch('train', '--resume', '--output_dir', str(self.folder))}",
            status=128 + number,
        )

    def load_best(self) -> bool:
        """Go back to the weights that evaluated best, if they aren't the present ones."""
        best = self.progress.best_step
        if best is None or best == self.progress.step:
            return False

        def is_whole() -> bool:
            try:
                return bool(verified(self.checkpoints.path(best)))
            except ValueError as damage:
                logger.warning(f"The best checkpoint is damaged ({damage}). Keeping the last model.")
                return False

        if whole := on_main(self.accelerator, is_whole):
            logger.info(f"Keeping the best model, from step {best}.")
            self.checkpoints.load_weights(best)
        return whole

    def finish(self, evaluation: Evaluation | None) -> dict[str, float]:
        task, metrics = self.job.task, evaluation.metrics if evaluation else {}
        module: Any = self.job.backend.whole(self.job.module, self.job.rebuild)
        if self.log:
            save_model(self.folder / "model", task, module.model, metrics, self.facts["data"])
            written = write_results(self.folder, task, evaluation, self.log.lines)
            runs.write_json(self.folder / "run.json", self.facts | {"finished": True})
            show_end(metrics, self.folder, ["model/", *written, "log.jsonl"], trained=True)
        return metrics
