"""Evaluate a model, or predict with it:  accelerate launch eval.py --model RUN_DIR [--eval_data FILE]

Every example is scored once, on any number of processes. train.py calls `evaluate` too.
"""

from evenstep.cli.parsing import answer_help, import_quickly

if __name__ == "__main__":
    answer_help("eval")  # before the slow imports
    import_quickly("evenstep.engine")

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from evenstep import engine
from evenstep.cli.flags import from_arguments, from_keywords
from evenstep.config import Config
from evenstep.engine import Backend, Evaluation, LocalBatch, Result, Split, TaskModule


def evaluate(
    module: TaskModule, config: Config, split: Split, accelerator: Accelerator, backend: Backend
) -> Evaluation:
    """All processes get the metrics. Only the main one gets the predictions."""
    evaluation = Evaluation(module.task, config, split)
    with (
        # The module itself, not DDP's wrapper. On a TPU, what can't decode there gets a copy on the host.
        backend.evaluating(module) as model,
        closing(engine.Loader(model, config, split, backend, training=False).evaluation_batches()) as batches,
        engine.Bar("Evaluating", len(split.examples), "example") as bar,
    ):
        model.eval()
        for local_batch in batches:
            ids, losses, predictions = local_batch.fit_in_memory(partial(score, model, local_batch, backend))

            # Gather a loss for each example, not a batch's 0-d mean: batches differ in size.
            # The tensors must have one shape on all processes, so pad them first.
            ids, losses = send_to_device((ids, losses), accelerator.device)
            ids, losses = accelerator.pad_across_processes((ids, losses), pad_index=-1)
            ids, losses = send_to_device(accelerator.gather_for_metrics((ids, losses)), "cpu")
            # gather_for_metrics trims only for a prepared loader. Here padding and dummy examples have id -1.
            real = ids >= 0
            # Predictions differ in length, so they travel as Python objects.
            by_process = engine.from_everyone(accelerator, (predictions, sum(local_batch.tokens)))

            if accelerator.is_main_process:
                losses = {name: loss[real] for name, loss in losses.items()}
                evaluation.add(local_batch.global_batch, ids[real], losses, by_process)
            bar.advance(len(local_batch.global_batch.examples))
    evaluation.finish(accelerator)
    for name, other in split.others.items():  # with several files in --eval_data
        evaluation.include(name, evaluate(module, config, other, accelerator, backend))
    return evaluation


@torch.no_grad()
def score(
    model: nn.Module, local_batch: LocalBatch, backend: Backend
) -> tuple[Tensor, dict[str, Tensor], dict]:
    """This process's example ids, their losses by name, and their predictions by id."""
    device, micro_batches = next(model.parameters()).device, local_batch.micro_batches
    outputs = []
    for micro in micro_batches:
        with local_batch.catching_oom(micro), local_batch.keyed(micro), backend.autocast():
            inputs = send_to_device(micro.inputs, device, non_blocking=backend.pins_memory)
            outputs.append(model(inputs, len(micro.ids), predict=True))  # forward, loss and predict
        backend.run_graph()
    outputs = send_to_device(outputs, "cpu")  # only now does the host wait for the device

    ids = [number for micro in micro_batches for number in micro.ids]
    predicted = [one for _, predictions in outputs for one in engine.by_example(predictions)]
    # A task may leave a named loss out of some batches, but all processes must gather the same ones.
    names = engine.from_everyone(backend.accelerator, [name for named, _ in outputs for name in named])
    absent = [torch.zeros(len(micro.ids)) for micro in micro_batches]
    losses = {
        name: torch.cat([named.get(name, zeros) for (named, _), zeros in zip(outputs, absent)])
        for name in dict.fromkeys(sum(names, []))
    }
    return torch.tensor(ids), losses, dict(zip(ids, predicted))


def evaluate_and_save(config: Config, accelerator: Accelerator, backend: Backend) -> Result:
    folder = engine.EvalFolder(config, accelerator)
    task = engine.make_task(config)
    split = folder.load_split(task)
    module = engine.build_module(task, config, backend, None, split)
    backend.prepare_to_evaluate(module)  # accelerator.prepare, without DDP
    engine.refuse_unfit_decoding(module, config, backend)
    engine.show_start(module, config, backend, split)
    with folder.open():
        return folder.finish(evaluate(module, config, split, accelerator, backend))


def run_job(config: Config) -> Result:
    with engine.Launch(config) as job:
        accelerator = Accelerator(
            cpu=job.on_cpu, mixed_precision=job.mixed_precision, kwargs_handlers=[job.timeout]
        )
        backend = job.backend_for(accelerator)
        with engine.checkpoints_as_models(config, accelerator):  # if --model is one, or an unfinished run
            return evaluate_and_save(config, accelerator, backend)


def run(**flags: Any) -> Result:
    """For a notebook: `run(model=folder, eval_data="new.csv").metrics`. A mistake raises UserError."""
    with from_keywords("eval", flags) as config:
        return run_job(config)


def main(argv: Sequence[Any] | None = None) -> None:
    """The command line. A mistake ends the process with one message."""
    with from_arguments("eval", argv) as config:
        run_job(config)


if __name__ == "__main__":
    main()
