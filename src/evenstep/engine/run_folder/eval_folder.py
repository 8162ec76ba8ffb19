"""The folder that eval.py writes to, and what it checks of the run that it scores."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from evenstep.config import PATH_FLAGS, Config
from evenstep.engine.data.splits import Split, load_eval_split
from evenstep.engine.distributed.gathering import on_main
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.overview import show_answers, show_end, show_speed
from evenstep.engine.run_folder.creating import lock, make_folder, refuse_if_taken
from evenstep.engine.run_folder.fingerprints import changed_code, code_fingerprints
from evenstep.engine.run_folder.results import Result, write_results
from evenstep.engine.run_folder.resuming import differences
from evenstep.lib import migration, storage
from evenstep.lib.errors import UserError, describe_rows, listing
from evenstep.lib.extensions import extensions_of
from evenstep.lib.stored_runs import read_summary, run_of
from evenstep.task import Task

logger = logging.getLogger(__name__)

HOLDING_OUT = {"seed", "eval_share", "streaming", "shuffle_rows"}


class EvalFolder:
    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        """It refuses a folder that is taken, before the slow work begins. `open` makes the folder."""
        self.config, self.accelerator = config, accelerator
        on_main(accelerator, lambda: refuse_if_taken(config, training=False))

    def load_split(self, task: Task) -> Split:
        """--eval_data, or a run's own held-out rows. A run's model and rows must still be what it stored."""
        config, accelerator = self.config, self.accelerator
        on_main(accelerator, lambda: check_model_of_run(task, config))
        split = load_eval_split(task, config, accelerator)
        on_main(accelerator, lambda: check_rows_of_run(task, config, split))
        return split

    @contextmanager
    def open(self) -> Iterator[None]:
        """No other job may take the folder meanwhile."""

        def take() -> Path:
            held = lock(folder := make_folder(self.config.output_dir, "eval"))
            to_close.callback(Path(held.lock_file).unlink, missing_ok=True)
            to_close.callback(held.release)
            refuse_if_taken(self.config, training=False)
            return folder

        with ExitStack() as to_close:
            self.folder = on_main(self.accelerator, take)
            yield

    def finish(self, evaluation: Evaluation) -> Result:
        """Show the results, and write them."""
        folder, task = self.folder, evaluation.task
        if self.accelerator.is_main_process:
            show_speed(evaluation)
            show_answers(task, evaluation)
            written = write_results(folder, folder.absolute().name, task, self.config, evaluation, log=[])
            show_end(evaluation.metrics, folder, written)
        return on_main(self.accelerator, lambda: Result.of(folder))


def changed_model_files(folder: Path, summary: dict) -> list[Path]:
    """Those of a run's model/ that may have been edited on purpose. Other weights are refused."""
    resume = storage.resume_command(folder)
    files = {folder / name: checksum for name, checksum in summary["written"].items() if name[:6] == "model/"}
    changed = [file for file in files if not file.is_file() or storage.checksum(file) != files[file]]
    for file in (file for file in changed if file.suffix == ".safetensors"):
        raise UserError(
            f"{file} is missing, or no longer what the run wrote. To write it again, move it away and run "
            f"{resume}. To evaluate the model as it is, give --model {folder / 'model'}."
        )
    migration.refuse_incomplete_model(folder, summary)
    if not summary["finished"]:
        raise UserError(
            f"{folder} is not finished and has no checkpoint. Its model/ is from before it was made longer: "
            f"to evaluate that, give --model {folder / 'model'}."
        )
    return changed


def check_model_of_run(task: Task, config: Config) -> None:
    if not (summary := read_summary(folder := run_of(config.model))):
        return
    flags = summary["flags"]
    changed = [] if config.model in config.exported else changed_model_files(folder, summary)
    edits = differences(config, flags, ("rows", "examples", "scores"))
    named = [edits[name] for name in edits if name in config.inherited and name not in PATH_FLAGS]
    named += [f"{file} has changed" for file in changed if file.name != "README.md"]
    if "made_from" in summary and (code := changed_code(summary["made_from"], code_fingerprints(task))):
        named.append(f"the code has changed, in {listing(code, 5)}")
    if named:
        logger.warning(f"Since the run, {'; and '.join(named)}.")
    if (trained_in := summary.get("precision")) and trained_in != config.precision:
        logger.info(f"For the run's own last digits, add --mixed_precision {trained_in}.")


def check_rows_of_run(task: Task, config: Config, split: Split) -> None:
    """Held-out rows are drawn again. If the draw differs, it includes rows that the model trained on."""
    summary = read_summary(run_of(config.model))
    if not summary or (config.eval_data and "eval_data" not in config.inherited):
        return
    before, now = summary["data"].get("evaluation"), split.fingerprint
    if before == now:
        return
    flags = differences(config, summary["flags"], ("rows", "examples"))
    if config.seed != summary["flags"].get("seed"):
        flags["seed"] = f"--seed was {summary['flags'].get('seed')} and is now {config.seed}"
    cause = "; ".join(flags.values()) or "the data has changed"
    change = f"The run was scored on {describe_rows(before)}, and these are {describe_rows(now)}: {cause}."
    is_same_draw = before and before["rows"] == now["rows"] and not flags.keys() & HOLDING_OUT
    is_read_otherwise = flags.keys() - set(PATH_FLAGS) or migration.rows_may_differ(summary, type(task))
    if not (config.eval_data or extensions_of(task).eval_sample or (is_same_draw and is_read_otherwise)):
        raise UserError(
            f"{change} Rows that were trained on would be scored. Restore the data and the flags, or give "
            "--eval_data."
        )
    logger.warning(change)
