"""The training loop, from top to bottom.

A step's loss is the sum of its examples' losses over the count of their targets. Every process knows that
count, so each can weight its own micro-batches, and the gradient doesn't depend on how the step was cut.
"""

import math
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from evenstep.config import Config
from evenstep.data.batches import GlobalBatch
from evenstep.distributed.choosing import backend_for
from evenstep.distributed.gathering import gather_mean
from evenstep.distributed.pace import Pace
from evenstep.distributed.process import catching_signals
from evenstep.errors import is_out_of_memory
from evenstep.evaluation import evaluate
from evenstep.job import Job, load_training_data, make_task
from evenstep.loading import Loader, MicroBatch
from evenstep.module import remember_buffers, train_mode
from evenstep.optimizing import make_optimizer, make_schedule
from evenstep.record import Record, refuse_to_overwrite
from evenstep.reporting.overview import show_start
from evenstep.reporting.terminal import Bar


def train(config: Config, accelerator: Accelerator) -> dict[str, float]:
    """What train.py does. Returns the final metrics."""
    backend = backend_for(accelerator, config)
    refuse_to_overwrite(config, accelerator)
    task = make_task(config)
    train_split, eval_split = load_training_data(task, accelerator)
    steps = train_split.total_steps(config)

    job = Job.build(task, accelerator, backend)
    optimizer = make_optimizer(job.module, config, fused=backend.fuses_optimizer)
    model, optimizer = accelerator.prepare(job.module, optimizer)
    backend.prepared(model)
    loader = Loader(task, job.planner(train_split, "train", accelerator.device.type), accelerator)
    learner = Learner(job, model, optimizer, make_schedule(config, steps), loader)
    pace = Pace(accelerator, model, loader.planner, balancing=config.balance == "speed")

    with Record(job, optimizer, train_split, eval_split, steps) as record:
        if record.finished:
            return record.earlier_metrics()
        progress = record.resume()
        show_start(task, backend, train_split, eval_split, loader.planner)
        batches = train_split.batches(config, progress.step, progress.position)

        with (
            catching_signals() as stop,
            closing(loader.shares(() if progress.stopped_early else batches, pace.speeds)) as shares,
            Bar("Training", steps, "step", progress.step) as bar,
        ):
            for batch, share in pace.timed(shares):
                line = learner.step(batch, share, progress.step)
                # A signal or the clock reaches one process first. They act on it together, after this step.
                agreed = pace.end_step([micro.tokens for micro in share], stop.signal, record.time_to_save())
                bar.show_step(record.log_step(batch, line | agreed.timing))

                if eval_split and is_due(config.eval_steps, progress.step) and not batch.is_last:
                    record.log_evaluation(evaluate(job, eval_split).metrics)
                at_milestone = batch.is_last or progress.stopped_early or progress.best_step == progress.step
                if agreed.signal or agreed.save or at_milestone or is_due(config.save_steps, progress.step):
                    record.save()
                if agreed.signal:
                    record.stop(agreed.signal)
                if progress.stopped_early:
                    break

        # The last step is saved by now, so nothing that goes wrong below loses any training.
        evaluation = None
        if eval_split and not progress.stopped_early:
            evaluation = evaluate(job, eval_split)
            record.log_evaluation(evaluation.metrics)
        if eval_split and (record.load_best() or evaluation is None):
            evaluation = evaluate(job, eval_split)
        return record.finish(evaluation)


def is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


@dataclass
class Learner:
    job: Job
    model: nn.Module
    """The job's module as Accelerate prepared it."""

    optimizer: torch.optim.Optimizer
    schedule: Callable[[int], float]
    loader: Loader

    def step(self, batch: GlobalBatch, share: list[MicroBatch], done: int) -> dict[str, Any]:
        """One update from one global batch, of which `share` is this process's part."""
        accelerator, config = self.job.accelerator, self.job.config
        restore_buffers = remember_buffers(self.job.module)
        train_mode(self.model)
        while (sums := self.accumulate(batch, share, done)) is None:
            self.optimizer.zero_grad()
            restore_buffers()

        own = sum(int(batch.examples.targets[micro.members].sum()) for micro in share)
        targets = torch.tensor([float(own)]).to(accelerator.device)
        # Gathered for the log only: the gradient needed no other process's count.
        means = {name: gather_mean(accelerator, total / targets, targets) for name, total in sums.items()}
        norm = accelerator.clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf)
        # The step's first wait for the device. All processes read the same norm, so they skip together.
        grad_norm = self.job.backend.read(norm)

        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule(done)
        if math.isfinite(grad_norm):
            self.optimizer.step()
        else:
            restore_buffers()
            if accelerator.scaler is not None:
                accelerator.scaler.update()  # fp16 overflowed: go on with a lower scale
        self.optimizer.zero_grad()
        self.job.backend.launch()

        losses = {name: mean.item() for name, mean in means.items()}
        named = {f"loss_{name}": value for name, value in losses.items() if name}
        return {
            "loss": sum(losses.values()),
            **named,
            "learning_rate": self.schedule(done),
            "grad_norm": grad_norm,
        }

    def accumulate(self, batch: GlobalBatch, share: list[MicroBatch], done: int) -> dict[str, Tensor] | None:
        """Leave the global batch's gradient in the model, and return this process's loss sums.

        If memory runs out, `share` is cut finer in place and None asks for another try.
        """
        accelerator, backend = self.job.accelerator, self.job.backend
        key = [self.job.config.seed, done, accelerator.process_index]
        backend.seed(int(np.random.RandomState(key).randint(2**31)))
        # The all-reduce averages over the processes, so each weights its examples that much more.
        scale = accelerator.num_processes / int(batch.examples.targets.sum())
        sums: dict[str, Tensor] = {}
        for micro in share:
            syncs = micro is share[-1] or not backend.defers_sync
            in_collective = backend.lockstep  # where the others can't be left waiting for a redo
            try:
                inputs = send_to_device(micro.batch, accelerator.device, non_blocking=True)
                weights = (micro.is_real * scale).to(accelerator.device, non_blocking=True)
                with nullcontext() if syncs else accelerator.no_sync(self.model):
                    with backend.autocast():
                        losses = self.model(inputs, len(weights))
                    in_collective |= syncs and accelerator.num_processes > 1
                    accelerator.backward((sum(losses.values()) * weights).sum())
            except Exception as error:
                if not is_out_of_memory(error) or in_collective or len(micro.members) <= 1:
                    raise
                share[:] = self.loader.cut_finer(batch, share, micro)
                return None
            for name, loss in losses.items():
                sums[name] = sums.get(name, 0) + (loss.detach() * (weights > 0)).sum()
            backend.launch()
        return sums
