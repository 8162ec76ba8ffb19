"""Finds out how an example's result depends on how a batch is split, by trying a few of the run's examples.

They include the longest, so the probe reaches every length at which the model may change its behaviour.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from evenstep.config import Config
from evenstep.engine.data.examples import Examples
from evenstep.engine.data.splits import Split
from evenstep.engine.model.module import Dependence, TaskModule
from evenstep.lib.extensions import MODEL_AUX, PACKING, FastPaths, extensions_of
from evenstep.lib.layers import batch_norms, has_dropout
from evenstep.lib.probing import computing_in_float32, left_as_found, raised
from evenstep.task import Data, Task

ROUNDING = 3e-5
TF32_ROUNDING = 1e-2


def uneven_examples(task: Task, train: Split | None, held_out: Split | None) -> tuple[list[Data], int]:
    """Two to four, shortest first, and the length of the last one: the longest of all."""
    splits = filter(None, (train, held_out))
    places = [(split.examples, index) for split in splits for index in first_of_each_length(split.examples)]
    places.sort(key=lambda place: place[0].lengths[place[1]])
    chosen = [places[rank] for rank in sorted({int(at * (len(places) - 1)) for at in (0, 0.1, 0.3, 1)})]
    longest = int(chosen[-1][0].lengths[chosen[-1][1]])
    return [task.load(examples.data[index], None) for examples, index in chosen], longest


def first_of_each_length(examples: Examples) -> list[int]:
    """The index of the first example of each length. If all have one length, the first two."""
    firsts = np.unique(examples.lengths, return_index=True)[1].tolist()
    return firsts if len(firsts) > 1 else list(range(min(len(examples), 2)))


def task_loss(losses: dict[str, Tensor]) -> Tensor:
    """Each example's, without the loss that the model adds, which is one number for a micro-batch."""
    return torch.stack([loss for name, loss in losses.items() if name != MODEL_AUX]).sum(dim=0)


class Score(NamedTuple):
    """Of one example."""

    loss: Tensor
    logits: Tensor | None
    """A classifier's logits are compared too, since a confident example's loss hardly moves."""


@dataclass
class Probe:
    module: TaskModule
    rounding: float

    only_model_aux: bool = False

    def score(self, examples: list[Data], length: int | None = None) -> list[Score]:
        device = next(self.module.parameters()).device
        batch = self.module.task.collate(deepcopy(examples), length)  # a task may change what it is given
        batch = self.module.fast_paths.complete(batch)
        with computing_in_float32(self.module):
            output, losses = self.module.run(send_to_device(batch, device), len(examples))
        total = (losses[MODEL_AUX] if self.only_model_aux else task_loss(losses)).cpu()
        classifies = isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(examples)
        return list(map(Score, total, output.float().cpu() if classifies else [None] * len(examples)))

    def score_cleanly(self, examples: list[Data], length: int | None = None) -> list[Score]:
        """As `score`, leaving no trace in the model or the random state."""
        with left_as_found(self.module):
            return self.score(examples, length)

    def is_steady(self, earlier: list[Data], examples: list[Data]) -> bool:
        """Whether an earlier micro-batch, with the random numbers that it draws, changes nothing."""
        with left_as_found(self.module):
            self.score(earlier)
            later = self.score(examples)
        return self.agree(later, self.score_cleanly(examples))

    def agree(self, first: list[Score], second: list[Score]) -> bool:
        pairs = [pair for scores in zip(first, second) for pair in zip(*scores)]
        return not any(
            (a - b).abs().max() > self.rounding * (b.abs().max() + 1)
            for a, b in pairs
            if a is not None and b is not None and a.shape == b.shape
        )


def find_dependence(
    module: TaskModule, config: Config, train: Split | None, held_out: Split | None
) -> Dependence:
    """It also turns packing off, if that changes a result."""
    task, probe = module.task, Probe(module, TF32_ROUNDING if config.tf32 else ROUNDING)
    module.train()
    found = Dependence(has_dropout(module), any(norm.training for norm in batch_norms(module)))
    versions = {name: weight._version for name, weight in module.named_parameters()}
    try:
        examples, longest = uneven_examples(task, train, held_out)
        length = task.max_length if train and train.stream else None  # longer rows may come
        module.eval()
        at_rest = compare_alone_and_batched(probe, examples, length, longest, found)
        # Some routers count padding among their tokens.
        if extensions_of(task).model_aux_loss and not found.coupling:
            aux = replace(probe, only_model_aux=True)
            found.padding |= not aux.agree(
                aux.score_cleanly(examples[:1]), aux.score_cleanly(examples[:1], longest)
            )
        module.train()
        # A model may act otherwise in training without dropout: a router may add noise, or limit an expert.
        if train and not (found.dropout or found.batch_norm or found.other):
            differs = not probe.agree(probe.score_cleanly(examples[:3]), at_rest[:3])
            found.noise = differs and not probe.is_steady(examples[:2], examples[:2])
            if differs and not found.noise:
                compare_alone_and_batched(probe, examples, length, longest, found)
    except Exception as error:  # if the loop's own micro-batches raise it too, it is shown in full then
        stop_packing(module.fast_paths, "it could not be tried on the rows")
        found.other = f"something unknown, since the probe raised {raised(error)}"
    for name, weight in module.named_parameters():
        if weight._version != versions.get(name):
            found.other = f"the forward pass, which rewrites {name}"
    module.eval()
    return found


def compare_alone_and_batched(
    probe: Probe, examples: list[Data], length: int | None, longest: int, found: Dependence
) -> list[Score]:
    """Note how the other examples of a micro-batch change a result. Returns the scores of all together."""
    paths = probe.module.fast_paths
    alone = [probe.score_cleanly([example])[0] for example in examples]
    together = probe.score_cleanly(examples, length)
    if paths.packs and not probe.agree(together, alone):
        stop_packing(paths, "it changes the results of long rows")
        packed, together = together, probe.score_cleanly(examples, length)
        if probe.agree(packed, together):  # packing wasn't the cause
            paths.outcomes[PACKING] = None
    if probe.agree(together, alone):
        return together
    if not probe.is_steady(examples[:1], examples[-1:]):
        found.other = "earlier micro-batches: even in evaluation, the model is random or changes itself"
    elif probe.agree(
        probe.score_cleanly(examples, longest)[-1:], probe.score_cleanly(examples[-1:], longest)
    ):
        found.padding = True  # since the longest, padded alike, scores the same in a batch and alone
    else:
        found.coupling, found.padding = True, False  # its micro-batches must stay whole
    return together


def stop_packing(paths: FastPaths, reason: str) -> None:
    if paths.packs:
        paths.outcomes[PACKING] = reason
