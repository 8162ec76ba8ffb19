"""Evaluate a model, or predict with it:  accelerate launch eval.py --model RUN_DIR [--eval_data FILE]

Every example is scored once, on any number of processes. train.py calls `evaluate` too.
"""

from evenstep.flags import check_flags, read_config, read_keywords

if __name__ == "__main__":
    check_flags("eval")  # so that --help and a mistyped flag don't wait for torch

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from evenstep.config import Config
from evenstep.data.cutting import evaluation_batches
from evenstep.data.micro_batches import Loader, Share
from evenstep.data.splits import Split, load_eval_split
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import from_everyone, on_main
from evenstep.distributed.launching import Launch
from evenstep.distributed.process import clean_exit
from evenstep.fast.host import return_freed_memory
from evenstep.module import Losses, TaskModule, build_module, by_example
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.overview import show_answers, show_end, show_speed, show_start
from evenstep.reporting.terminal import Bar, show_messages
from evenstep.run_folder.creating import evaluation_folder, refuse_if_taken
from evenstep.run_folder.rescoring import check_model_of_run, check_rows_of_run
from evenstep.run_folder.results import Result, write_results
from evenstep.tasks import make_task


def main(argv: Sequence[Any] | None = None) -> None:
    """The command line. A mistake ends the process with one message."""
    with clean_exit():
        run_job(read_config("eval", argv))


def run(**flags: Any) -> Result:
    """For a notebook: `run(model=folder, eval_data="new.csv").metrics`. A mistake raises UserError."""
    return run_job(read_keywords("eval", flags))


def run_job(config: Config) -> Result:
    with Launch(config) as job:
        accelerator = Accelerator(
            cpu=job.on_cpu, mixed_precision=job.mixed_precision, kwargs_handlers=[job.timeout]
        )
        show_messages(accelerator.is_main_process)
        return evaluate_and_save(config, accelerator, job.backend_for(accelerator))


def evaluate_and_save(config: Config, accelerator: Accelerator, backend: Backend) -> Result:
    on_main(accelerator, lambda: refuse_if_taken(config, training=False))
    task = make_task(config)
    on_main(accelerator, lambda: check_model_of_run(task, backend.precision))
    split = load_eval_split(task, accelerator)
    on_main(accelerator, lambda: check_rows_of_run(task, split))
    module = build_module(task, backend, None, split)
    backend.prepare_to_evaluate(module)  # accelerator.prepare, without DDP
    show_start(task, backend, None, split, None)

    with evaluation_folder(config, accelerator) as folder:
        evaluation = evaluate(module, split, accelerator, backend)
        if accelerator.is_main_process:
            show_speed(evaluation)
            show_answers(task, evaluation)
            written = write_results(folder, folder.absolute().name, task, evaluation, log=[])
            show_end(evaluation.metrics, folder, written, trained=False)
    return on_main(accelerator, lambda: Result.of(folder))


def evaluate(module: TaskModule, split: Split, accelerator: Accelerator, backend: Backend) -> Evaluation:
    """All processes get the metrics. Only the main one gets the predictions."""
    task, evaluation = module.task, Evaluation(module.task, split)
    batches = evaluation_batches(task, split, accelerator.num_processes)  # longest examples first
    with (
        # The module itself, not DDP's wrapper. On a TPU, a task that generates gets a copy on the host.
        backend.evaluating(module, module.rebuild, task.generates) as model,
        closing(Loader(task, model, split, backend, training=False).shares(batches)) as shares,
        Bar("Evaluating", len(split.examples), "example") as bar,
    ):
        for share in shares:
            ids, losses, predictions = share.fit_in_memory(partial(score, model.eval(), share, backend))

            # Gather a loss for each example, not a batch's 0-d mean: batches differ in size.
            # The tensors must have one shape on all processes, so pad them first.
            ids, losses = send_to_device((ids, losses), accelerator.device)
            ids, losses = accelerator.pad_across_processes((ids, losses), pad_index=-1)
            ids, losses = send_to_device(accelerator.gather_for_metrics((ids, losses)), "cpu")
            # gather_for_metrics trims only for a prepared loader. Here padding and filler have the id -1.
            real = ids >= 0
            # Predictions differ in length, so they travel as Python objects.
            by_process = from_everyone(accelerator, (predictions, sum(share.tokens)))

            if accelerator.is_main_process:
                losses = {name: loss[real] for name, loss in losses.items()}
                evaluation.add(share.global_batch, ids[real], losses, by_process)
            bar.advance(len(share.global_batch.examples))
    return_freed_memory()
    evaluation.metrics = on_main(accelerator, evaluation.summarize)
    return evaluation


@torch.no_grad()
def score(model: nn.Module, share: Share, backend: Backend) -> tuple[Tensor, Losses, dict[int, Any]]:
    """This process's example ids, their losses by name, and their predictions by id."""
    device = next(model.parameters()).device
    outputs = []
    for micro in share.micro_batches:
        with share.catching_oom(micro), backend.autocast():
            inputs = send_to_device(micro.inputs, device, non_blocking=backend.pins_memory)
            outputs.append(model(inputs, len(micro.ids), predict=True))
        backend.run_graph()
    outputs = send_to_device(outputs, "cpu")  # only now does the host wait for the device

    ids = [number for micro in share.micro_batches for number in micro.ids]
    predicted = [one for _, predictions in outputs for one in by_example(predictions)]
    # A task may leave a named loss out of some batches, but all processes must gather the same ones.
    names = from_everyone(backend.accelerator, [name for named, _ in outputs for name in named])
    absent = [torch.zeros(len(micro.ids)) for micro in share.micro_batches]
    losses = {
        name: torch.cat([named.get(name, zeros) for (named, _), zeros in zip(outputs, absent)])
        for name in dict.fromkeys(sum(names, []))
    }
    return torch.tensor(ids), losses, dict(zip(ids, predicted))


if __name__ == "__main__":
    main()
