"""Scores a few examples in any company and leaves no trace. It also finds where their random numbers lie."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from evenstep.engine.model.module import TaskModule
from evenstep.engine.randomness.draws import Draws, Layout, Shape, Site
from evenstep.engine.randomness.generators import HostState, device_state, same_numbers
from evenstep.engine.randomness.hashing import keys_for
from evenstep.engine.randomness.keying import Keying
from evenstep.engine.randomness.stand_ins import INTEGER
from evenstep.lib.extensions import MODEL_AUX, PACKING, FastPaths
from evenstep.lib.probing import left_as_found
from evenstep.task import Data

HEADS, TAILS = 1 - 2**-24, 2**-24


def task_loss(losses: dict[str, Tensor]) -> Tensor:
    """Each example's, without the loss that the model adds, which is one number for a micro-batch."""
    return torch.stack([loss for name, loss in losses.items() if name != MODEL_AUX]).sum(dim=0)


class Score(NamedTuple):
    """Of one example."""

    loss: Tensor
    logits: Tensor | None
    """A classifier's logits are compared too, since a confident example's loss hardly moves."""
    escaped: bool
    """Whether its micro-batch made a draw that isn't keyed."""


class ProbedDraws(Draws):
    coin = HEADS
    """The value of a draw that all examples share. It may choose a branch, so a probe tries both ends."""

    seen: list[tuple[Site, Shape]] | None = None
    """If it is a list, all draws are noted in it, and count as shared."""

    def factors(self, kind: str, shape: Shape, device: torch.device) -> tuple[Tensor, Tensor] | None:
        if self.seen is not None:
            self.seen.append((self.site(kind, shape), shape))
            self.layout.axes[self.site(kind, shape)] = None
        return super().factors(kind, shape, device)

    def fractions(self, kind: str, like: Tensor) -> Tensor:
        drawn = super().fractions(kind, like)
        return drawn.fill_(self.coin) if self.layout.axes[self.site(kind, like.shape)] is None else drawn


@dataclass
class Probe:
    """For use within `computing_in_float32`."""

    module: TaskModule
    examples: list[Data]
    """Shortest first. The methods take indices into them, which are also the examples' ids."""

    rounding: float
    layout: Layout = field(default_factory=Layout)
    coin: float = HEADS
    may_pack: bool = False
    only_model_aux: bool = False

    def score(self, chosen: Sequence[int], length: int | None = None) -> list[Score]:
        with left_as_found(self.module):
            return self.run(chosen, length, ProbedDraws(self.layout))

    def score_after(self, earlier: Sequence[int], chosen: Sequence[int]) -> list[Score]:
        """With whatever an earlier micro-batch has left in the model."""
        with left_as_found(self.module):
            self.run(earlier, None, draws := ProbedDraws(self.layout))
            return self.run(chosen, None, draws)

    def run(self, chosen: Sequence[int], length: int | None, draws: ProbedDraws) -> list[Score]:
        module, device = self.module, next(self.module.parameters()).device
        keying, draws.coin = Keying(draws, partial(device_state, device)), self.coin
        with same_numbers(device), keying.following(module.model):
            examples = [deepcopy(self.examples[index]) for index in chosen]  # a task may change them
            host = HostState()
            with nullcontext() if self.may_pack else without_packing(module.fast_paths):
                batch = module.task.collate(examples, length)
            drew = host.has_changed()
            batch = send_to_device(module.fast_paths.complete(batch), device)
            with keying.micro_batch(keys_for(0, 0, chosen)):
                output, losses = module.run(batch, len(chosen))
        total = (losses[MODEL_AUX] if self.only_model_aux else task_loss(losses)).cpu()
        classifies = isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(chosen)
        logits = output.float().cpu() if classifies else [None] * len(chosen)
        return [Score(*pair, drew or keying.escaped) for pair in zip(total, logits)]

    def agree(self, first: list[Score], second: list[Score]) -> bool:
        pairs = [pair for one, other in zip(first, second) for pair in zip(one[:2], other[:2])]
        return all(one.escaped == other.escaped for one, other in zip(first, second)) and not any(
            (a - b).abs().max() > self.rounding * (b.abs().max() + 1)
            for a, b in pairs
            if a is not None and b is not None and a.shape == b.shape
        )

    def draws_of(self, copies: int) -> tuple[list[tuple[Site, Shape]], bool]:
        """For copies of the shortest example, and whether any other draw escaped."""
        draws = ProbedDraws(Layout())
        draws.seen = []
        with left_as_found(self.module):
            return draws.seen, self.run([0] * copies, None, draws)[0].escaped

    def extend_layout(self) -> bool:
        """The examples' axis is the one that grows from 2 copies to 3. Returns whether the model draws."""
        two, escaped = self.draws_of(2)
        three = self.draws_of(3)[0] if two else []
        if [site for site, _ in two] == [site for site, _ in three]:  # not so if each example draws by itself
            found = {site: [axis] for site, axis in self.layout.axes.items()}
            for (site, small), (_, large) in zip(two, three):
                grown = [axis for axis in range(site.ndim) if small[axis] != large[axis]]
                is_plain = all(3 * small[axis] == 2 * large[axis] for axis in grown)
                # A shared integer may choose among more branches than a probe can try.
                is_plain &= bool(grown) or site.kind != INTEGER
                found.setdefault(site, []).extend((grown or [None]) if is_plain else [0, None])
            self.layout.axes = {site: axes[0] for site, axes in found.items() if len(set(axes)) == 1}
        return bool(two) or escaped


@contextmanager
def without_packing(paths: FastPaths) -> Iterator[None]:
    outcomes, paths.outcomes = paths.outcomes, {PACKING: "not now"}
    try:
        yield
    finally:
        paths.outcomes = outcomes


@contextmanager
def without_zero_matrices(model: nn.Module) -> Iterator[None]:
    """A matrix that starts at 0, as LoRA's second one does, would hide all that flows through it."""
    trained = (weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1)
    held = {w: w.data for w in trained if not (w[:1].any() or w.any())}  # its first row mostly tells
    generator = torch.Generator().manual_seed(0)
    for weight in held:
        weight.data = 0.05 * torch.randn(weight.shape, generator=generator).to(weight)
    try:
        yield
    finally:
        for weight, zeros in held.items():
            weight.data = zeros
