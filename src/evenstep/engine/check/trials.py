"""Tries a task on a few examples, for the mistakes that show only on a GPU or on several."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from evenstep.config import Config
from evenstep.engine.check.watching import DeviceWatch, LossWatch, WrongDevice, tensors_in
from evenstep.engine.data.splits import Split
from evenstep.engine.model.building import add_fast_paths, build_on_cpu, refuse_unread_flags
from evenstep.engine.model.dependence import find_dependence, uneven_examples
from evenstep.engine.model.measuring import check_loss_counts, try_metrics
from evenstep.engine.model.module import TaskModule
from evenstep.engine.model.optimizing import check_optimizers, own_optimizer, own_scheduler
from evenstep.engine.model.probe import task_loss
from evenstep.lib.errors import UserError, listing
from evenstep.lib.extensions import Extensions, extensions_of, overrides
from evenstep.lib.probing import locate_error
from evenstep.task import Batch, Data, Task


class Fault(str):
    """A mistake, with its fix."""


class Limit(str):
    """What a run copes with, though it may not be meant."""


class Unchecked(str):
    """What could not be tried."""


@dataclass
class Trial:
    task: Task
    module: TaskModule
    examples: list[Data]
    """Shortest first."""

    lengths: list[int]
    targets: list[int]

    def batch(self, indices: list[int], length: int | None = None) -> Batch:
        batch = self.task.collate([self.examples[index] for index in indices], length)
        return self.module.with_companion(self.module.fast_paths.complete(batch))

    def losses(self, indices: list[int], length: int | None = None) -> Tensor:
        return task_loss(self.module(self.batch(indices, length), len(indices)))

    def run(self, groups: list[list[int]], length: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """The examples' losses and the gradient of their sum, computed group by group."""
        self.module.zero_grad()
        losses = []
        for group in groups:
            losses.append(self.losses(group, length))
            losses[-1].sum().backward()
        return torch.cat(losses).detach(), [w.grad for w in self.module.parameters() if w.grad is not None]


def try_task(
    task: Task, config: Config, train: Split, held_out: Split | None
) -> tuple[TaskModule | None, list[str]]:
    """The module, unless it can't be built, and the findings."""
    try:
        module = build_on_cpu(task, config)
        optimizer = own_optimizer(task, module.model) or torch.optim.SGD([{"params": module.parameters()}])
        own_scheduler(task, optimizer, train.total_steps(config))
        check_optimizers(task, config, module.model, [optimizer])
    except UserError as error:
        return None, [Fault(str(error))]
    except (AssertionError, RuntimeError) as error:
        if "cuda" not in str(error).lower() and "nvidia" not in str(error).lower():
            raise
        where = locate_error(error)
        return None, [Fault(f"{where} builds on a fixed device. Build on the CPU: the loop moves the model.")]
    config.max_new_tokens = min(config.max_new_tokens, 4)
    # Five of uneven length, and short ones, to be quick.
    examples = train.examples.with_targets()
    by_length = np.argsort(examples.lengths, kind="stable")
    chosen = by_length[np.linspace(0, (len(by_length) - 1) * 0.6, 5).round().astype(int)].tolist()
    loaded = [task.load(examples.data[index], None) for index in chosen]
    lengths, targets = examples.lengths[chosen].tolist(), examples.targets[chosen].tolist()
    trial = Trial(task, module.eval(), loaded, lengths, targets)

    findings: list[str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Using a target size")  # we name it, with its fix
        findings += devices(trial)
        if not any("fixed device" in finding for finding in findings):
            findings += (broken := list(shapes(trial)))
            if not broken:
                module.dependence = find_dependence(module, config, train, held_out)
                check_loss_counts(module, train)
                try_metrics(module, config, held_out)
                refuse_unread_flags(task, config)
                findings += [*means(trial), *gradients(trial), *splitting(trial)]
                return module, [*findings, *fast_against_plain(trial, config, train, held_out)]
    return module, [*findings, Unchecked("the loss's scale and the gradients, until these faults are fixed.")]


def devices(trial: Trial) -> Iterator[str]:
    batch = trial.batch([0, 2, 4])
    try:
        with DeviceWatch(trial.task, trial.module, batch), torch.no_grad():
            for mode in (True, False):
                output = trial.task.forward(trial.module.model.train(mode), batch)
                trial.task.loss(output, batch)
            trial.task.predict(trial.module.model, output, batch)
    except WrongDevice as fault:
        yield Fault(f'{fault} On a GPU this is "found at least two devices".')
    except Exception as error:  # whatever it is, it isn't about devices
        yield Unchecked(f"devices, past the {type(error).__name__} at {locate_error(error)}.")
    else:
        yield Unchecked("devices, in code that these few examples don't reach.")
    trial.module.eval()


def shapes(trial: Trial) -> Iterator[str]:
    """At two batch sizes, so that no other axis can pass for the batch."""
    task, model = trial.task, trial.module.model
    broadcasts = []
    for indices in ([0, 1, 2, 3, 4], [0, 2, 4]):
        size, batch = len(indices), trial.batch(indices)
        try:
            output = task.forward(model, batch)
            outputs = list(tensors_in(output))
            if any(t.ndim for t in outputs) and not any(t.shape[:1] == (size,) for t in outputs):
                yield Fault(
                    f"For {size} examples the output has shape {tuple(outputs[0].shape)}: its first axis "
                    "isn't the batch. Flatten with x.flatten(1), not x.view(-1, n), and use "
                    'batch_first=True. This is "The size of tensor a (20) must match the size of tensor b '
                    '(10)".'
                )
                return
            with LossWatch(size, 0) as watch:
                loss = task.loss(output, batch)
        except (RuntimeError, ValueError) as error:
            if not any(word in str(error) for word in ("size", "shape")):
                raise
            yield Fault(
                f"Shapes don't match at {locate_error(error)}: {error}. Keep the batch as the first axis, "
                "and give the output and the labels one shape."
            )
            return
        broadcasts.append(watch.broadcasts)
        if len(broadcasts) == 2 or not watch.broadcasts:
            for line in broadcasts[0].keys() & watch.broadcasts.keys():
                shape = watch.broadcasts[line]
                yield Fault(f"{line} broadcasts silently: {shape}. Give both one shape, as with squeeze(-1).")
                return
            if faults := list(loss_shape(loss, size)):
                yield from faults
                return
    try:
        with torch.no_grad():
            trial.module(batch, size, predict=True)
    except UserError as error:
        yield Fault(str(error).removesuffix(" train.py --check finds out why."))


def loss_shape(loss: Tensor | dict[str, Tensor], size: int) -> Iterator[str]:
    for name, value in (loss if isinstance(loss, dict) else {"": loss}).items():
        what = f"The loss `{name}`" if name else "The loss"
        if not isinstance(value, Tensor) or value.ndim == 0:
            yield Fault(
                f"{what} is one number, a mean or a sum over the batch, where per-example sums are due. Use "
                'reduction="none", and sum over each example\'s targets.',
            )
        elif value.shape != (size,):
            yield Fault(
                f"{what} has shape {tuple(value.shape)} for {size} examples. Its first axis must be the "
                f"batch, and its only one: reshape to ({size}, -1) and sum(dim=1)."
            )
        elif not value.isfinite().all():
            yield Fault(
                f"{what} is not finite: {value.tolist()}. Look for a division by zero, a log of zero, or a "
                "row that is all masked."
            )


def means(trial: Trial) -> Iterator[str]:
    if overrides(trial.task, "loss_counts"):
        yield Unchecked("means in the loss, since one may be right for a loss with a count of its own.")
        return
    lines = []
    for index in [i for i, count in enumerate(trial.targets) if count > 1][-3:]:
        batch = trial.batch([index])
        with torch.no_grad():
            output = trial.task.forward(trial.module.model, batch)
            with LossWatch(1, trial.targets[index]) as watch:
                trial.task.loss(output, batch)
        lines.append(watch.means)
    for line in sorted(set.intersection(*lines)) if lines else ():
        yield Fault(
            f"{line} takes a mean over an example's targets, where per-example sums are due: the loop "
            "divides by the targets again. Sum instead."
        )


def gradients(trial: Trial) -> Iterator[str]:
    trial.module.train()
    trial.module.zero_grad()
    loss = trial.losses([0, 1, 2, 3, 4]).sum()
    if loss.requires_grad:
        loss.backward()
    unused = [name for name, w in trial.module.model.named_parameters() if w.requires_grad and w.grad is None]
    # Many pretrained models have parts for other uses.
    if unused and loss.requires_grad and extensions_of(trial.task).is_pretrained:
        yield Unchecked(f"{listing(unused, 4)}, which get no gradient from these examples.")
    elif unused:
        yield Fault(
            f"No gradient reaches {listing(unused, 4)}. Such parameters never learn, and they "
            "stall plain DDP. Use them, remove them, or call requires_grad_(False)."
        )
    trial.module.eval()


def splitting(trial: Trial) -> Iterator[str]:
    """With dropout and BatchNorm at rest, an example's gradient must not depend on the rest of its batch."""
    if not any(weight.grad is not None for weight in trial.module.parameters()):
        return
    if trial.module.dependence[False].padding and extensions_of(trial.task).is_pretrained:
        return  # that is the architecture, and no mask would fix it. The run won't pad.
    each = [[index] for index in range(5)]
    alone, together = trial.run(each), trial.run([[0, 1, 2, 3, 4]])
    room = min(trial.lengths[-1] + 8, trial.task.max_length or trial.lengths[-1] + 8)
    if not same(together, trial.run([[0, 1, 2, 3, 4]])):
        yield Unchecked("splitting and padding, since the model is random even in eval mode.")
    elif torch.allclose(alone[0], together[0] * 5, rtol=1e-2) and not same(alone, together):
        yield Fault(
            "The loss is divided by the batch size, a mean where per-example sums are due. Leave all "
            "dividing to the loop."
        )
    elif not same(alone, trial.run(each, room)):
        yield Fault(
            "The gradient changes with how far an example is padded: a mask is missing. Mask the padding "
            "in attention, in pooling and in the loss."
        )
    elif same(alone, together):
        return
    elif trial.lengths[0] < trial.lengths[-1] and torch.allclose(alone[0][-1], together[0][-1], rtol=1e-5):
        yield Fault(
            "The gradient changes when a longer example pads the batch: a mask is missing. Mask the "
            "padding in attention, in pooling and in the loss."
        )
    else:
        yield Limit(
            "An example's loss depends on the others in its batch, so the run uses virtual devices. If "
            "that isn't meant, look for an operation over axis 0."
        )


def fast_against_plain(trial: Trial, config: Config, train: Split, held_out: Split | None) -> Iterator[str]:
    """Losses and gradients, on rows from the shortest to the longest. This leaves the fast paths on."""
    task, found = trial.task, trial.module.dependence[False]
    if not (config.fast_paths and type(extensions_of(task)).speed_up is not Extensions.speed_up):
        return
    examples, _ = uneven_examples(task, train, held_out)
    trial, indices = replace(trial, examples=examples), list(range(len(examples)))
    groups = [[index] for index in indices] if found.padding else [indices]
    plain = trial.run(groups)
    add_fast_paths(trial.module, train, torch.device("cpu"))
    trial.module.dependence = find_dependence(trial.module, config, train, held_out)
    if found.other or found.unkeyed or found.layout.axes:
        yield Unchecked("the fast paths, since two runs of the plain one may differ.")
    elif not same(trial.run(groups), plain):
        yield Fault(
            "The fast paths give other losses or gradients than the plain one, on the shortest and longest "
            "rows. Use --fast_paths false."
        )


def same(first: tuple[Tensor, list[Tensor]], second: tuple[Tensor, list[Tensor]]) -> bool:
    difference = sum(float((a - b).square().sum()) for a, b in zip(first[1], second[1])) ** 0.5
    size = sum(float(a.square().sum()) for a in first[1]) ** 0.5
    return torch.allclose(first[0], second[0], rtol=1e-3, atol=1e-5) and difference <= 2e-3 * size + 1e-6
