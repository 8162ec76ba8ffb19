"""The folder that eval.py writes to, and what it checks of the run that it scores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from evenstep.config import Config
from evenstep.engine.data.splits import Split, load_eval_split
from evenstep.engine.distributed.gathering import on_main
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.overview import show_answers, show_end, show_speed
from evenstep.engine.run_folder.creating import lock, make_folder, refuse_if_taken
from evenstep.engine.run_folder.rescoring import check_model_of_run, check_rows_of_run
from evenstep.engine.run_folder.results import Result, write_results
from evenstep.task import Task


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
            show_end(evaluation.metrics, folder, written, trained=False)
        return on_main(self.accelerator, lambda: Result.of(folder))
