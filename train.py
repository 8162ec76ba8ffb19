"""Train a model:  accelerate launch train.py [--config recipes/X.yaml] [flags]

A step's loss is the sum of its examples' losses, divided by the number of targets (labels, or tokens to
predict) in the global batch. So the gradient doesn't depend on how that batch is split over processes and
micro-batches. The model and its loss are in src/evenstep/tasks/, and docs/editing.md has common edits.
"""

from evenstep.cli.parsing import answer_help, import_quickly

if __name__ == "__main__":
    answer_help("train")  # before the slow imports
    import_quickly("evenstep.engine")

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin, send_to_device
from evenstep.eval import evaluate
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from evenstep import engine
from evenstep.cli.flags import from_arguments, from_keywords
from evenstep.config import Config
from evenstep.engine import Backend, Evaluation, LocalBatch, Result


def train(config: Config, accelerator: Accelerator, backend: Backend) -> Result:
    """`backend` has the few things that differ between one device, DDP, FSDP and a TPU."""
    folder = engine.RunFolder(config, backend)
    task = engine.make_task(config)
    train_split, eval_split = engine.load_splits(task, config, accelerator)
    steps = train_split.total_steps(config)

    module = engine.build_module(task, config, backend, train_split, eval_split)  # the model and its loss
    # The task's `build_optimizer` and `build_scheduler` if it has them, or else the two functions below.
    optimizer = engine.own_optimizer(task, module.model) or make_optimizer(module.model, config, backend)
    scheduler = engine.own_scheduler(task, optimizer, steps) or make_scheduler(optimizer, config, steps)
    model, optimizer, scheduler = accelerator.prepare(module, optimizer, scheduler)
    backend.finish_preparing(model)  # checks FSDP's shards; keeps idle processes out of DDP's average
    loader = engine.Loader(module, config, train_split, backend)  # not prepared: that would repeat examples

    state = {"optimizer": optimizer, "scheduler": scheduler}  # all that is named here is saved and resumed
    scored = module  # the model that is evaluated, and written to model/

    def evaluate_model() -> Evaluation:
        return evaluate(scored, config, eval_split, accelerator, backend)

    with folder.open(module, state, train_split, eval_split, evaluate_model):
        if folder.was_finished:
            return folder.result()
        progress = folder.resume()
        engine.show_start(module, config, backend, eval_split, loader)

        with engine.Monitor(model, loader, folder, progress) as monitor:  # progress bar, timers and signals
            for local_batch in monitor.remaining_batches():
                values = train_step(model, optimizer, scheduler, local_batch, config, accelerator, backend)
                values, status = monitor.end_step(local_batch, values)  # reads all tensors in one wait
                batch, skipped = local_batch.global_batch, not math.isfinite(values["grad_norm"])
                if skipped:
                    local_batch.skip()  # restores BatchNorm's statistics, and lowers fp16's loss scale
                progress.advance(batch, values["loss"], skipped)
                step = progress.step

                if step % config.logging_steps == 0 or step == 1 or batch.is_last or skipped:
                    folder.log_step(progress, batch, values | status.timing)
                progress.stop_if_diverged(local_batch.bad_rows(values["loss"]), fp16=bool(accelerator.scaler))

                if eval_split and config.evaluates_after(step, batch.ends_epoch) and not batch.is_last:
                    folder.record_evaluation(progress, evaluate_model())

                ending = status.signal or batch.is_last or progress.stopped_early
                if status.save_is_due or ending or progress.best_step == step:
                    folder.save(progress)
                if status.signal:
                    raise folder.stopped_by(status.signal, progress)
                if progress.stopped_early:
                    break

        # The last step is saved, so a failure from here on loses no training.
        folder.write_model_before_decoding(scored, progress)
        evaluation = None
        if eval_split and progress.awaits_evaluation:
            folder.record_evaluation(progress, evaluation := evaluate_model())
        went_back = folder.load_best(progress)  # only with --load_best_model_at_end or early stopping
        if eval_split and (went_back or not evaluation):
            evaluation = evaluate_model()
        return folder.finish(scored, evaluation)


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    local_batch: LocalBatch,
    config: Config,
    accelerator: Accelerator,
    backend: Backend,
) -> dict[str, Any]:
    """One update, from this process's part of the global batch. The numbers that it returns are logged."""
    model.train()
    # If memory runs out, this starts over with smaller micro-batches.
    losses = local_batch.fit_in_memory(lambda: accumulate(model, local_batch, accelerator, backend))
    # For the log, from the processes that have work. A loss is 0-d, and gather needs an axis to join along.
    gathered = accelerator.gather({name: loss.reshape(1) for name, loss in sorted(losses.items())})
    losses = {name: by_process[: backend.busy_processes].mean() for name, by_process in gathered.items()}
    parts = {f"loss_{name}": loss for name, loss in losses.items() if name}
    values: dict[str, Any] = {"loss": sum(losses.values()), **parts}

    # Accelerate's clipping, unlike torch's, first unscales fp16 gradients and averages those of a TPU.
    norm = accelerator.clip_grad_norm_(model.parameters(), config.max_grad_norm or math.inf)
    values |= {"learning_rate": scheduler.get_last_lr()[0], "grad_norm": norm}
    # All processes skip a step whose norm isn't finite. A TPU doesn't wait to see, and takes it back instead.
    with backend.checking(norm) as may_step:
        if may_step:
            optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return values


def accumulate(
    model: nn.Module, local_batch: LocalBatch, accelerator: Accelerator, backend: Backend
) -> dict[str, Tensor]:
    """Gradient accumulation. Returns this process's part of each of the task's losses, as 0-d tensors."""

    def scale(name: str) -> float:
        # The all-reduce averages over the processes that have work, so multiply by their number for the sum.
        return backend.busy_processes / local_batch.global_batch.count(name)

    totals: dict[str, Tensor] = {}
    for micro in local_batch.seeded_micro_batches():
        # DDP can all-reduce during the last backward pass. FSDP does in each, to keep the gradients sharded.
        syncing = nullcontext() if micro.syncs else accelerator.no_sync(model)
        # `keyed` gives each example dropout masks of its own, which are the same on any hardware.
        with syncing, local_batch.catching_oom(micro), local_batch.keyed(micro):
            # Dummy examples, for an idle process or a TPU's fixed shapes, get weight 0.
            inputs, weights = micro.inputs, micro.is_real
            inputs, weights = send_to_device((inputs, weights), accelerator.device, backend.pins_memory)
            with backend.autocast():
                by_example = model(inputs, len(weights))  # the task's forward and loss
            losses = {name: (loss * weights).sum() * scale(name) for name, loss in by_example.items()}
            accelerator.backward(sum(losses.values()))
        local_batch.keep_losses(micro, by_example)  # to name the rows if the loss is NaN
        totals |= {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
        if len(local_batch.micro_batches) > 1:  # otherwise the gather of the loss, which comes next, does it
            backend.run_graph()  # a TPU computes lazily; elsewhere this does nothing
    local_batch.synchronize(model)  # all-reduces the gradients, unless the last backward pass did
    return totals


def make_optimizer(model: nn.Module, config: Config, backend: Backend) -> Optimizer:
    """A group's `lr` is its peak rate, which the scheduler multiplies."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optim == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    adam: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    return torch.optim.AdamW(groups, lr=config.learning_rate, fused=backend.fuses_optimizer or None, **adam)


def make_scheduler(optimizer: Optimizer, config: Config, total_steps: int | None) -> LRScheduler:
    kind, warmup_steps = engine.schedule_settings(config, total_steps)
    return get_scheduler(kind, optimizer, warmup_steps, total_steps)


def run_job(config: Config) -> Result:
    if config.check:
        return engine.check_task(config)
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True,  # `synchronize` needs it; it also fixes the order of the sums
        broadcast_buffers=False,  # processes may run different numbers of forward passes
        gradient_as_bucket_view=True,
    )
    with engine.Launch(config) as job:
        accelerator = Accelerator(
            cpu=job.on_cpu,  # without it, CPU processes each train a copy of their own
            mixed_precision=job.mixed_precision,
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # `scale` does the dividing
            step_scheduler_with_optimizer=False,  # otherwise it steps once for each process
            kwargs_handlers=[ddp, job.timeout],
        )
        return train(config, accelerator, job.backend_for(accelerator))


def run(**flags: Any) -> Result:
    """For a notebook or a sweep: `run(task=MyTask, batch_size=32).metrics`. A mistake raises UserError."""
    with from_keywords("train", flags) as config:
        return run_job(config)


def main(argv: Sequence[Any] | None = None) -> None:
    """The command line. A mistake ends the process with one message."""
    with from_arguments("train", argv) as config:
        run_job(config)


if __name__ == "__main__":
    main()
