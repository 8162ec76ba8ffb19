"""The folder of a training run. Only the main process writes to it, except for FSDP's shards."""

import logging
import math
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from torch.optim import Optimizer

from evenstep.config import Config
from evenstep.engine.batching.limits import refuse_unfit_decoding
from evenstep.engine.data.global_batches import GlobalBatch
from evenstep.engine.data.overlap import save_inputs
from evenstep.engine.data.splits import Split
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import on_main
from evenstep.engine.distributed.tensor_files import unpickle
from evenstep.engine.model.module import TaskModule
from evenstep.engine.model.optimizing import check_optimizers
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.overview import show_end
from evenstep.engine.run_folder.checkpoints import Checkpoints, newest_whole, verified
from evenstep.engine.run_folder.creating import lock, make_folder, refuse_if_taken
from evenstep.engine.run_folder.exporting import EXPORTS, export_checkpoints, flags_to_export, kept_exports
from evenstep.engine.run_folder.fingerprints import fingerprints
from evenstep.engine.run_folder.log import Log, tracker_names
from evenstep.engine.run_folder.named_state import is_schedule, take_apart
from evenstep.engine.run_folder.own_files import replacing_results, set_aside
from evenstep.engine.run_folder.progress import Progress, check_best_metric
from evenstep.engine.run_folder.results import (
    Result,
    merge_adapters,
    save_model,
    summary_of,
    write_card,
    write_progress_report,
    write_results,
)
from evenstep.engine.run_folder.resuming import Summary, growth, is_more_patient, refuse_other_run
from evenstep.lib import migration, storage
from evenstep.lib.errors import Stopped, UserError
from evenstep.lib.extensions import extensions_of, overrides
from evenstep.lib.own_runs import claim_run
from evenstep.lib.process import same_launch
from evenstep.lib.stored_runs import newest_progress, read_summary
from evenstep.lib.terminal import describe_metrics

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, config: Config, backend: Backend) -> None:
        """It refuses a folder that is taken, before the slow work begins. `open` makes the folder."""
        self.config, self.backend, self.accelerator = config, backend, backend.accelerator
        on_main(self.accelerator, lambda: refuse_if_taken(config, training=True))
        on_main(self.accelerator, lambda: tracker_names(config))
        self.log: Log | None = None
        self.has_model = False
        config.output_dir, config.exported, self.exports = on_main(self.accelerator, self._export)

    def _export(self) -> tuple[str | None, dict[str, str], list[str]]:
        """The folder, `Config.exported` and the flags in it. Only for these is the folder made so early."""
        config, folder = self.config, Path(self.config.output_dir or "")
        if config.resume and (storage.saved_steps(folder / "checkpoints") or (folder / "model").exists()):
            return config.output_dir, kept_exports(folder), read_summary(folder).get(EXPORTS, [])
        if not (flags := list(flags_to_export(config))):
            return config.output_dir, {}, []
        with lock(folder := self._make_folder()):
            return str(folder), export_checkpoints(config, folder), flags

    def _make_folder(self) -> Path:
        name = self.config.run_name or self.config.task.rpartition(":")[2].lower()
        return make_folder(self.config.output_dir, storage.as_file_name(name))

    @property
    def title(self) -> str:
        return self.config.run_name or self.folder.absolute().name

    @contextmanager
    def open(
        self,
        module: TaskModule,
        state: dict[str, Any],
        train: Split,
        held_out: Split | None,
        evaluate: Callable[[], Evaluation],
    ) -> Iterator[None]:
        """First it refuses what would otherwise go wrong in silence, or only at a resume or at the end."""
        config, self.task, self.evaluate = self.config, module.task, evaluate
        self.checkpoints = Checkpoints(Path(), module, state, self.backend)
        parts = self.checkpoints.parts()
        optimizers = [part for part in parts.values() if isinstance(part, Optimizer)]
        check_optimizers(self.task, config, module.model, optimizers)
        unpickle(pickle.dumps(take_apart(parts, module)[0]), "The loop's `state`")
        self.decodes = bool(held_out) and self.task.generates
        if self.decodes:
            refuse_unfit_decoding(module, config, self.backend)
        check_best_metric(self.task, config, lambda: evaluate().metrics)

        self.summary = summary_of(module, config, train, held_out)
        made_from = on_main(self.accelerator, lambda: fingerprints(module, config, train.examples))
        self.summary |= {"made_from": made_from, EXPORTS: self.exports}
        with ExitStack() as self.to_close:
            self.folder, self.was_finished, self.found = on_main(self.accelerator, lambda: self._open(train))
            self.checkpoints.folder, self.saved_at = self.folder / "checkpoints", time.monotonic()
            yield

    def _open(self, train: Split) -> tuple[Path, bool, dict[str, Any] | None]:
        """The folder, whether its run is already finished, and the checkpoint to go on from."""
        config, kind = self.config, type(self.task)
        folder = self.folder = self._make_folder()
        self.to_close.callback(lock(folder).release)
        refuse_if_taken(config, training=True)
        earlier, progress = read_summary(folder), newest_progress(folder)
        self.summary |= {"id": earlier.get("id") or uuid.uuid4().hex, "written": earlier.get("written", {})}
        had_model = earlier.get("finished") or (folder / "model").exists()
        if had_model or storage.saved_steps(folder / "checkpoints"):
            comparable = migration.comparable(earlier, self.summary, kind)
            refuse_other_run(config, self.summary, comparable, progress)
            if self._stays_finished(earlier, progress):
                return folder, True, None
            if progress.get("best_step") and not config.keeps_best:
                models = [
                    name for name in earlier["written"] if name[:6] == "model/" and (folder / name).exists()
                ]
                set_aside(folder, models, "the earlier model may be the best")
        if found := newest_whole(folder / "checkpoints"):
            found = migration.upgraded_checkpoint(found, earlier)
            if progress.get("step") == self.summary["steps"] != found["progress"]["step"]:  # it was damaged
                refuse_other_run(config, self.summary, comparable, found["progress"])
            found["is_unchecked"] = "made_from" not in earlier
            migration.warn_of_corrections(earlier, self.summary, kind)
        elif had_model:
            start = f", from --model {folder}" if (folder / "model").exists() else ""
            raise UserError(
                f"{folder} has no checkpoint to go on from. Start again in another folder{start}."
            )
        elif config.resume:
            logger.info(f"No checkpoint in {folder}: starting from the beginning.")
        self._write_summary(self.summary)
        save_inputs(folder, train.inputs)
        step = found["progress"]["step"] if found else 0
        self.log = Log(folder, self.summary["id"], step, config, self.accelerator)
        self.to_close.callback(self.log.close)
        return folder, False, found

    def _stays_finished(self, earlier: Summary, progress: dict[str, Any]) -> bool:
        """False if the run is made longer, or if results are missing that a checkpoint can give again."""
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
                merge_adapters(folder, staged, self.task, config, self.summary)
            self._write_summary(earlier | {"flags": earlier["flags"] | {"merge_lora": True}})
            logger.info(f"Merged the adapters into {folder / 'model'}, and kept them in adapter/.")
        state = "is finished: it stopped early" if has_stopped else "is finished"
        flags = "--early_stopping_patience" if has_stopped else "--max_steps or --num_train_epochs"
        logger.log(logging.WARNING if longer else logging.INFO, f"{folder} {state}. To go on, raise {flags}.")
        return True

    def _write_summary(self, summary: Summary) -> None:
        """run.json is written before and after config.yaml, so that a kill in between leaves a usable run."""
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
        progress.awaits_evaluation |= progress.step == self.summary["steps"] and not progress.stopped_early
        logger.info(f"Resuming from {self.checkpoints.path(progress.step)}.")
        if self.config.keeps_best and progress.awaits_evaluation:  # the step that it ended on may be its best
            self.record_evaluation(progress, self.evaluate())
        return progress

    def log_step(self, progress: Progress, batch: GlobalBatch, values: dict[str, Any]) -> None:
        """An entry describes its own step. Only `mean_loss` is of all steps since the last entry."""
        entry = {"step": progress.step, "epoch": (batch.epoch or 0) + 1, **values}
        entry |= {"mean_loss": progress.take_mean_loss(), "examples": len(batch.examples)}
        entry |= {"targets": batch.target_count, "tokens": int(batch.examples.lengths.sum())}
        if self.log:
            self.log.write(entry if math.isfinite(values["grad_norm"]) else entry | {"skipped": True})

    def record_evaluation(self, progress: Progress, evaluation: Evaluation) -> None:
        """In the log and, if it is the best so far, in `progress`."""
        step, metrics = progress.step, evaluation.metrics
        if self.log:
            self.log.write({"step": step} | {f"eval_{name}": value for name, value in metrics.items()})
        if self.config.evaluates != "no":
            logger.info(f"Step {step}: evaluation {describe_metrics(metrics)}")
        progress.track_best(metrics, self.config)

    def save(self, progress: Progress) -> None:
        if self.log:
            self.log.sync()  # the log must never be behind a checkpoint
        self.checkpoints.save(progress, self.summary, keep=self.config.save_total_limit)
        if not progress.awaits_evaluation:  # otherwise the final report follows
            self._report(progress.step)
        self.saved_at = time.monotonic()

    def _report(self, step: int) -> None:
        def write() -> None:
            assert self.log
            with replacing_results(self.folder, self.summary["written"]) as staged:
                write_progress_report(staged, self.title, self.config, self.log.entries, step)

        on_main(self.accelerator, write)

    def stopped_by(self, number: int, progress: Progress) -> Stopped:
        step = progress.step
        if progress.awaits_evaluation:  # so `save` has left the report to the end, which won't come
            self._report(step)
        return Stopped(
            f"Stopped by {signal.Signals(number).name} after step {step}, saved. The run works as --model "
            f"as it is, and --resume --max_steps {step} ends it here. To go on:\n"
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

    def write_model_before_decoding(self, module: TaskModule, progress: Progress) -> None:
        """Decoding may run out of memory. If an earlier step may be the best, it has already run once."""
        if not self.decodes or (self.config.keeps_best and progress.best_step not in (None, progress.step)):
            return
        is_spoiled = overrides(self.task, "save") and not extensions_of(self.task).saves_without_changes
        whole: Any = self.backend.copy_on_host(module) if is_spoiled else self.backend.whole(module)

        def write() -> None:
            with replacing_results(self.folder, self.summary["written"]) as staged:
                self._save_model(staged, whole.model, {})
            self._write_summary(self.summary)

        on_main(self.accelerator, write)
        self.has_model = True

    def finish(self, module: TaskModule, evaluation: Evaluation | None) -> Result:
        """Write the model, unless that is done, and the results."""
        whole: Any = module if self.has_model else self.backend.whole(module)  # FSDP's shards are gathered
        if self.log:
            self.log.write_hparams(evaluation.metrics if evaluation else {})
            self._write_results(whole.model, evaluation, self.log.entries)
        return self.result()

    def _save_model(self, staged: Path, model: nn.Module, metrics: dict[str, float]) -> None:
        save_model(
            staged / "model", self.folder / "model", self.task, self.config, model, metrics, self.summary
        )

    def _write_results(self, model: nn.Module, evaluation: Evaluation | None, log: list[dict]) -> None:
        metrics, folder = evaluation.metrics if evaluation else {}, self.folder
        with replacing_results(folder, self.summary["written"], whole_folders=not self.has_model) as staged:
            if self.has_model:
                write_card(staged / "model", self.task, self.config, metrics, self.summary)
            else:
                self._save_model(staged, model, metrics)
            names = write_results(staged, self.title, self.task, self.config, evaluation, log)
        claim_run(folder, self.summary)
        storage.write_json(folder / "run.json", self.summary | {"finished": True})
        show_end(metrics, folder, ["model/", *names, "log.jsonl"], self._next_command())

    def _next_command(self) -> str:
        takes_files = "eval_data" not in {*extensions_of(self.task).flags_to_read} - self.config.read_by_task
        data = ["--eval_data", "YOUR_FILE"] if takes_files else []  # a DatasetTask may not read that flag
        return same_launch("eval", "--model", str(self.folder), *data)

    def result(self) -> Result:
        return on_main(self.accelerator, lambda: Result.of(self.folder))
