"""Finds out how an example's result depends on how a batch is split, by trying a few of the run's examples.

They include the longest, so the probe reaches every length at which the model may change its behaviour.
"""

from dataclasses import replace

import numpy as np

from evenstep.config import Config
from evenstep.engine.data.examples import Examples
from evenstep.engine.data.splits import Split
from evenstep.engine.model.module import Dependence, TaskModule
from evenstep.engine.model.probe import HEADS, TAILS, Probe, without_zero_matrices
from evenstep.engine.randomness.draws import Layout
from evenstep.lib.abridging import repeated_layers
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import PACKING, FastPaths, extensions_of
from evenstep.lib.layers import batch_norms
from evenstep.lib.probing import computing_in_float32, raised
from evenstep.task import Data, Task

ROUNDING = 3e-5
TF32_ROUNDING = 1e-2
NOT_REPEATABLE = (
    "The model gives other results for the same examples, weights and seed, so no two runs would be alike. "
    "If it has a random generator of its own, draw from torch's global one instead, as torch.randn_like(x) "
    "does. To go on as it is, add --native_dropout."
)


def uneven_examples(task: Task, train: Split | None, held_out: Split | None) -> tuple[list[Data], int]:
    """Two to four, shortest first, and the length of the last one: the longest of all."""
    splits = list(filter(None, (train, held_out, *(held_out.others.values() if held_out else ()))))
    splits = [split for split in splits if split.examples.targets.any()] or splits  # others may not collate
    places = [(split.examples, index) for split in splits for index in first_of_each_length(split.examples)]
    places.sort(key=lambda place: place[0].lengths[place[1]])
    chosen = [places[rank] for rank in sorted({int(at * (len(places) - 1)) for at in (0, 0.1, 0.3, 1)})]
    longest = int(chosen[-1][0].lengths[chosen[-1][1]])
    return [task.load(examples.data[index], None) for examples, index in chosen], longest


def first_of_each_length(examples: Examples) -> list[int]:
    """The index of the first example of each length. If all have one length, the first two."""
    firsts = np.unique(examples.lengths, return_index=True)[1].tolist()
    return firsts if len(firsts) > 1 else list(range(min(len(examples), 2)))


def find_dependence(
    module: TaskModule, config: Config, train: Split | None, held_out: Split | None
) -> dict[bool, Dependence]:
    """By `training`. It also turns packing off, if that changes a result."""
    normalizes = any(norm.training for norm in batch_norms(module.train()))
    found = {False: Dependence(), True: Dependence(batch_norm=normalizes)}
    versions = {name: weight._version for name, weight in module.named_parameters()}
    try:
        with without_zero_matrices(module), computing_in_float32(module):
            examine(module, config, train, held_out, found)
    except Exception as error:  # if the loop's own micro-batches raise it too, it is shown in full then
        stop_packing(module.fast_paths, "it could not be tried on the rows")
        for one in found.values():
            one.other, one.unkeyed = f"something unknown, since the probe raised {raised(error)}", True
    rewritten = [name for name, weight in module.named_parameters() if weight._version != versions.get(name)]
    for one in found.values():
        extend_to_skipped_layers(one.layout, module)
        if rewritten:
            one.other = f"the forward pass, which rewrites {rewritten[-1]}"
        elif one.other == NOT_REPEATABLE:
            if not config.native_dropout:
                raise UserError(NOT_REPEATABLE)
            one.other = "random numbers that follow no seed"
        if config.native_dropout:
            one.unkeyed, one.layout = one.unkeyed or bool(one.layout.axes), Layout()
    module.eval()
    return found


def extend_to_skipped_layers(layout: Layout, module: TaskModule) -> None:
    """They draw as the first of their kind does."""
    names = {part: name for name, part in module.named_modules()}
    probed = list(layout.axes.items())
    for layer, first in repeated_layers(module).items() if probed else ():
        for site, axis in probed:
            if f"{site.module}.".startswith(f"{names[first]}."):
                layout.axes[site._replace(module=site.module.replace(names[first], names[layer], 1))] = axis


def examine(
    module: TaskModule,
    config: Config,
    train: Split | None,
    held_out: Split | None,
    found: dict[bool, Dependence],
) -> None:
    examples, longest = uneven_examples(module.task, train, held_out)
    length = module.task.max_length if train and train.stream else None  # longer rows may come
    at_rest, in_training = found[False], found[True]
    probe = Probe(module.eval(), examples, TF32_ROUNDING if config.tf32 else ROUNDING, at_rest.layout)
    short = range(len(examples))[:3]

    probe.extend_layout()
    compare_in_each_branch(probe, length, longest, at_rest)
    if extensions_of(module.task).model_aux_loss and not at_rest.coupling:  # some routers count padding
        aux = replace(probe, only_model_aux=True)
        at_rest.padding |= not aux.agree(aux.score([0]), aux.score([0], longest))
    if train:
        in_training.coupling, in_training.padding = at_rest.coupling, at_rest.padding
        in_training.other, resting = at_rest.other, probe.score(short)
        probe = replace(probe, module=module.train(), layout=in_training.layout, coin=HEADS)
        for norm in batch_norms(module):  # which would hide any other way in which examples mix
            norm.eval()
        draws = probe.extend_layout()
        if draws and (config.native_dropout or in_training.other):
            in_training.unkeyed = True
        # Without random numbers, a model may still act otherwise in training: a router may limit an expert.
        elif draws or not probe.agree(probe.score(short), resting):
            compare_in_each_branch(probe, length, longest, in_training)
    for training, one in found.items():
        if one.mixes and not one.unkeyed and (train or not training):
            probe = replace(probe, module=module.train(training), layout=one.layout)
            others = range(len(examples) - 1) or [0]
            one.padding |= not probe.agree(probe.score(others), probe.score(others, longest))


def compare_in_each_branch(probe: Probe, length: int | None, longest: int, found: Dependence) -> None:
    compare_alone_and_batched(probe, length, longest, found)
    if None in probe.layout.axes.values():
        probe = replace(probe, coin=TAILS)
        probe.extend_layout()
        compare_alone_and_batched(probe, length, longest, found)


def compare_alone_and_batched(probe: Probe, length: int | None, longest: int, found: Dependence) -> None:
    """Note how the other examples of a micro-batch change a result."""
    paths, everyone = probe.module.fast_paths, range(len(probe.examples))
    last = [everyone[-1]]
    alone = [probe.score([index])[0] for index in everyone]
    escaped = any(score.escaped for score in alone)
    together = replace(probe, may_pack=True).score(everyone, length)
    if paths.packs and not probe.agree(together, alone):
        packed, together = together, probe.score(everyone, length)
        if not probe.agree(packed, together):
            stop_packing(paths, "it changes the results of long rows")
    if escaped or together[0].escaped:
        stop_packing(paths, "it would change the model's random numbers")
        escaped = found.unkeyed = True
    elif probe.agree(together, alone):
        return
    if not probe.agree(probe.score_after([0], last), alone[-1:]):
        is_repeatable = probe.agree(probe.score(last), alone[-1:])
        found.other = (
            "earlier micro-batches, since the model changes itself" if is_repeatable else NOT_REPEATABLE
        )
        return
    orders = [probe.layout.stacked, True] if probe.layout.axes else [False]
    for stacked in () if escaped else dict.fromkeys(orders):
        trial = replace(probe, layout=replace(probe.layout, stacked=stacked))
        # Does the longest, padded alike, score the same in a batch and alone?
        if trial.agree(trial.score(everyone, longest)[-1:], trial.score(last, longest)):
            probe.layout.stacked = stacked
            found.padding |= not probe.agree(probe.score(everyone, length), alone)
            return
    if (escaped or probe.layout.axes) and ignores_its_neighbours(probe):
        found.unkeyed = True  # so its draws are the cause
    else:
        found.coupling = True


def ignores_its_neighbours(probe: Probe) -> bool:
    """The two micro-batches have one shape, so that even torch's generator draws the same for both."""
    second = min(1, len(probe.examples) - 1)
    return probe.agree(probe.score([0] * 4 + [second] * 4)[4:], probe.score([second] * 8)[4:])


def stop_packing(paths: FastPaths, reason: str) -> None:
    if paths.packs:
        paths.outcomes[PACKING] = reason
