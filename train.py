"""Train a model:  accelerate launch train.py [--config recipes/X.yaml] [flags]

A step's loss is the sum of its examples' losses, divided by the number of targets (labels, or tokens to
predict) in the global batch. Every process knows that number. So the gradient is the same however the
batch is cut into the processes' shares, and those into micro-batches. Only dropout, BatchNorm and a loss
that couples examples depend on the cut. --virtual_devices N makes it the same N groups on any hardware.

The model and its loss are in the task's file. docs/editing.md has common edits.
"""

from evenstep.flags import check_flags, read_config, read_keywords, schedule_settings

if __name__ == "__main__":
    check_flags("train")  # so that --help and a mistyped flag don't wait for torch

import math
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin, send_to_device, set_seed
from evenstep.eval import evaluate
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from evenstep.check import check_task
from evenstep.config import Config
from evenstep.data.micro_batches import Loader, Share
from evenstep.data.splits import load_splits
from evenstep.distributed.backend import Backend
from evenstep.distributed.gathering import gather_numbers
from evenstep.distributed.launching import Launch
from evenstep.distributed.output import surviving_closed_output
from evenstep.distributed.pace import Pace
from evenstep.distributed.process import clean_exit
from evenstep.distributed.signals import catching_signals, restoring_signals
from evenstep.errors import UserError
from evenstep.layers import remember_buffers, train_mode
from evenstep.module import all_reduce_gradients, build_module
from evenstep.optimizing import own_optimizer, own_scheduler
from evenstep.reporting.evaluation import Evaluation
from evenstep.reporting.overview import show_start
from evenstep.reporting.terminal import Bar, show_messages
from evenstep.run_folder.best_metric import check_best_metric
from evenstep.run_folder.results import Result
from evenstep.run_folder.run import RunFolder, refuse_to_overwrite
from evenstep.tasks import make_task


def main(argv: Sequence[Any] | None = None) -> None:
    """The command line. A mistake ends the process with one message."""
    with clean_exit():
        run_job(read_config("train", argv))


def run(**flags: Any) -> Result:
    """For a notebook or a sweep: `run(task=MyTask, batch_size=32).metrics`. A mistake raises UserError."""
    with restoring_signals(), surviving_closed_output():
        return run_job(read_keywords("train", flags))


def run_job(config: Config) -> Result:
    if config.check:
        check_task(config)
        return Result({}, None)
    # With find_unused_parameters, DDP sums in the same order in every step, so a resume is exact.
    # `all_reduce_gradients` needs it too.
    # Without broadcast_buffers, processes may run different numbers of forward passes.
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    with Launch(config) as job:
        accelerator = Accelerator(
            cpu=job.on_cpu,  # or CPU processes wouldn't join one group
            mixed_precision=job.mixed_precision,
            # We accumulate by ourselves, so `backward` must not divide, whatever the launcher says.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            step_scheduler_with_optimizer=False,  # or it would step once for each process
            kwargs_handlers=[ddp, job.timeout],
        )
        show_messages(accelerator.is_main_process)
        return train(config, accelerator, job.backend_for(accelerator))


def make_optimizer(model: nn.Module, config: Config, backend: Backend) -> Optimizer:
    """A group's `lr` is its peak rate, which the scheduler multiplies."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise UserError("The model has no parameter to train. Check --freeze, and `build_model`.")
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optim == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    adam: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    return torch.optim.AdamW(groups, lr=config.learning_rate, fused=backend.fuses_optimizer or None, **adam)


def make_scheduler(optimizer: Optimizer, config: Config, total_steps: int | None) -> LRScheduler:
    kind, warmup_steps = schedule_settings(config, total_steps)
    return get_scheduler(kind, optimizer, warmup_steps, total_steps)


def train(config: Config, accelerator: Accelerator, backend: Backend) -> Result:
    """`backend` has the few things that differ between one device, DDP, FSDP and a TPU."""
    refuse_to_overwrite(config, accelerator)
    task = make_task(config)
    train_split, eval_split = load_splits(task, accelerator)
    total_steps = train_split.total_steps(config)

    # `module` is the task's model and loss together. `model` is the same, wrapped for DDP or FSDP.
    module = build_module(task, backend, train_split, eval_split)
    # The task's `build_optimizer` and `build_scheduler` if it has them, or else the two functions above.
    optimizer = own_optimizer(task, module.model) or make_optimizer(module.model, config, backend)
    scheduler = own_scheduler(task, optimizer, total_steps) or make_scheduler(optimizer, config, total_steps)
    model, optimizer, scheduler = accelerator.prepare(module, optimizer, scheduler)
    backend.check_prepared(model)
    # The loader isn't prepared: it already gives each process its share of a batch, and repeats no example.
    loader = Loader(task, module, train_split, backend, training=True)
    # This times the processes. With --balance speed, the loader gives the faster ones larger shares.
    pace = Pace(accelerator, model, loader.planner, balancing=config.balance == "speed")

    state = {"optimizer": optimizer, "scheduler": scheduler}  # all that is named here is saved and resumed
    scored = module  # the model that is evaluated, and written to model/

    check_best_metric(task, lambda: evaluate(scored, eval_split, accelerator, backend).metrics)
    with RunFolder(task, train_split, eval_split, module, state, backend) as folder:
        if folder.was_finished:
            return folder.result()
        progress = folder.resume()
        show_start(task, backend, train_split, eval_split, loader)

        def evaluate_step() -> Evaluation:
            evaluation = evaluate(scored, eval_split, accelerator, backend)
            folder.log_evaluation(progress.step, evaluation.metrics)
            progress.track_best(evaluation.metrics, config)
            return evaluation

        if config.keeps_best and progress.awaits_evaluation:  # the step that a run ended on may be its best
            evaluate_step()
        batches = train_split.batches(config, progress.step, progress.position)

        with (
            catching_signals() as caught,
            closing(loader.shares(() if progress.stopped_early else batches, pace.speeds)) as shares,
            Bar("Training", total_steps, "step", progress.step) as bar,
        ):
            for share in pace.timed(shares):
                values = train_step(model, optimizer, scheduler, share, progress.step, accelerator, backend)
                skipped, is_last = not math.isfinite(values["grad_norm"]), share.global_batch.is_last
                progress.advance(share.global_batch, skipped)

                # One process gets a signal or sees the timer first, but all must act in the same step.
                own = {"signal": caught.signal, "save": folder.is_time_to_save()}
                everyone = gather_numbers(accelerator, own | pace.measure(share.tokens))
                signal = int(max(everyone["signal"]))
                values |= pace.end_step(everyone)

                bar.show_step(values["loss"])
                if is_due(config.logging_steps, progress.step) or progress.step == 1 or is_last or skipped:
                    folder.log_step(progress.step, share.global_batch, values)
                progress.stop_if_diverged(share.bad_rows(values["loss"]), fp16=accelerator.scaler is not None)

                eval_is_due = config.evaluates_after(progress.step, share.global_batch.ends_epoch)
                if eval_split and eval_is_due and not is_last:
                    evaluate_step()

                save_is_due = any(everyone["save"]) or is_due(config.save_steps, progress.step)
                ending = signal or is_last or progress.stopped_early
                if save_is_due or ending or progress.best_step == progress.step:
                    folder.save(progress)
                if signal:
                    raise folder.stopped_by(signal, progress.step)
                if progress.stopped_early:
                    break

        # The last step is saved, so a failure from here on loses no training.
        evaluation = evaluate_step() if eval_split and progress.awaits_evaluation else None
        went_back = folder.load_best(progress)  # only with --load_best_model_at_end or early stopping
        if eval_split and (went_back or not evaluation):
            evaluation = evaluate(scored, eval_split, accelerator, backend)
        folder.finish(backend.whole(scored, scored.rebuild), evaluation)
        return folder.result()


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    share: Share,
    step: int,
    accelerator: Accelerator,
    backend: Backend,
) -> dict[str, Any]:
    """One update. `share` is this process's part of the global batch. The result is logged and charted."""
    config = backend.config
    train_mode(model)
    restore_buffers = remember_buffers(model)  # BatchNorm's running statistics

    def discard() -> None:
        optimizer.zero_grad()
        restore_buffers()

    # If memory runs out, the share is split into smaller micro-batches and run again.
    losses = share.fit_in_memory(
        lambda: accumulate(model, share, step, accelerator, backend, restore_buffers), undo=discard
    )
    if config.virtual_devices:  # keep group 0's BatchNorm statistics: it ran last on the main process
        backend.broadcast_buffers(model)
    seed_from(config.seed, step)  # from here on all processes draw the same random numbers

    # For the log. A loss is 0-d and gather joins along the first axis, so give it one.
    losses = {name: accelerator.gather(loss.reshape(1)).mean() for name, loss in sorted(losses.items())}

    # Accelerate's clipping, unlike torch's, first unscales fp16 gradients and averages those of a TPU.
    norm = accelerator.clip_grad_norm_(model.parameters(), config.max_grad_norm or math.inf)
    values = {"learning_rate": scheduler.get_last_lr()[0], "grad_norm": backend.read(norm)}
    if math.isfinite(values["grad_norm"]):  # the same on all processes, so they skip a step together
        optimizer.step()
        optimizer.zero_grad()
    else:
        discard()
        backend.skip_step()  # lowers fp16's loss scale; readies a TPU's next all-reduce
    scheduler.step()
    backend.run_graph()  # a TPU computes lazily; elsewhere this does nothing

    parts = {name: loss.item() for name, loss in losses.items()}
    return {"loss": sum(parts.values()), **{f"loss_{name}": parts[name] for name in parts if name}, **values}


def accumulate(
    model: nn.Module,
    share: Share,
    step: int,
    accelerator: Accelerator,
    backend: Backend,
    restore_buffers: Callable[[], None],
) -> dict[str, Tensor]:
    """Gradient accumulation over this process's micro-batches. Returns its part of each named loss."""
    config = backend.config
    seed_from(config.seed, step, accelerator.process_index)  # each process has its own dropout masks
    # The all-reduce averages over the processes, so multiply by their number to get the sum.
    scale = accelerator.num_processes / (share.global_batch.target_count or 1)
    totals: dict[str, Tensor] = {}
    for micro in share.micro_batches:
        if config.virtual_devices:  # each group starts as if it had a device to itself
            seed_from(config.seed, step, micro.group)
            restore_buffers()
        # DDP can all-reduce during the last backward pass. FSDP does in each, to keep the gradients sharded.
        with nullcontext() if micro.syncs else accelerator.no_sync(model), share.catching_oom(micro):
            with backend.autocast():
                # Filler examples, for an idle process or a TPU's fixed shapes, get weight 0.
                inputs, weights = micro.inputs, micro.is_real * scale
                inputs, weights = send_to_device((inputs, weights), accelerator.device, backend.pins_memory)
                by_example = model(inputs, len(weights))
                losses = {name: (loss * weights).sum() for name, loss in by_example.items()}
            accelerator.backward(sum(losses.values()))
        share.keep_losses(micro, by_example)
        totals |= {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
        backend.run_graph()
    if not micro.syncs:  # memory might have run out in that pass, and an all-reduce can't be started over
        all_reduce_gradients(model)
    return totals


def seed_from(*key: int) -> None:
    """The random state follows from the seed and the step, so a checkpoint needn't store it."""
    set_seed(int(np.random.RandomState(key).randint(2**31)))


def is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


if __name__ == "__main__":
    main()
