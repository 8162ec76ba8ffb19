"""The draws of one micro-batch: the example that each value belongs to, and the place in the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenstep.engine.randomness.hashing import fractions, mix, place_key, stride
from evenstep.lib.extensions import PackedTokens

Shape = tuple[int, ...]
ATTENTION = "attention"  # the kind of a draw for (examples, heads, queries, keys)


class Site(NamedTuple):
    module: str
    """The innermost one that is running; "" in the task's own code."""
    kind: str
    ndim: int


@dataclass
class Layout:
    """Where the examples lie in a task's draws. engine/model/probe.py finds that out."""

    axes: dict[Site, int | None] = field(default_factory=dict)
    """None where all examples share a draw, as in dropping a whole layer."""

    stacked: bool = False
    """An example may take several places on its axis: in a row, or one in each of several stacked batches."""


class NotKeyed(Exception):
    """This draw is left to torch's own generator."""


class Draws:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.running: list[tuple[str, int]] = []  # modules, each with its name's key

    def begin(self, keys: Tensor) -> None:
        self.keys, self.host_seed = {keys.device: keys}, torch.initial_seed()
        self.examples, self.in_backward = len(keys) - 2, False
        self.counts: dict[str, int] = {}
        self.hashed: dict[Any, tuple[Tensor, Tensor]] = {}
        self.by_ticket: dict[tuple[int, Shape], tuple[Tensor, Tensor] | None] = {}

    def bits(self, kind: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """Uniform over int32."""
        shape = tuple(shape)
        if torch.compiler.is_compiling():  # a compiled graph recomputes by itself
            factors = self.factors(kind, shape, device)
        elif torch.initial_seed() != self.host_seed:  # the model has set a seed, to get those very numbers
            factors = None
        else:
            # Gradient checkpointing rewinds the host's generator, so a ticket seen before is a recomputation.
            ticket = int(torch.empty((), dtype=torch.int64, device="cpu").random_()), shape
            if ticket not in self.by_ticket:
                self.by_ticket[ticket] = self.factors(kind, shape, device)
            factors = self.by_ticket[ticket]
        if factors is None:
            raise NotKeyed
        return factors[0] * factors[1]

    def fractions(self, kind: str, like: Tensor) -> Tensor:
        return fractions(self.bits(kind, like.shape, like.device))

    def site(self, kind: str, shape: Sequence[int]) -> Site:
        return Site(self.running[-1][0], kind, len(shape))

    def factors(self, kind: str, shape: Shape, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """The hashes of the rows and of the columns. None for a draw that the layout doesn't cover."""
        site, packed = self.site(kind, shape), PackedTokens.running
        if site not in self.layout.axes or self.in_backward:
            return None
        axis = self.layout.axes[site]
        if axis is None:
            packed = None
        elif not self.fits(kind, shape, axis, packed):
            return None
        # Packed examples that attend one by one make a single draw together.
        first = packed.attending.start if packed and kind == ATTENTION else 0
        self.counts[site.module] = self.counts.get(site.module, 0) + (not first)
        hashed, name = (packed or self).hashed, (kind == ATTENTION, shape, axis, device, first)
        if name not in hashed:
            hashed[name] = self.hash(kind, shape, axis, device, packed)
        rows, columns = hashed[name]
        return rows, columns * place_key(self.running[-1][1], self.counts[site.module])

    def fits(self, kind: str, shape: Shape, axis: int, packed: PackedTokens | None) -> bool:
        if not packed:
            return shape[axis] % self.examples == 0
        sequences, width = packed.rows[:, packed.attending].shape
        if kind == ATTENTION:
            return axis == 0 and (shape[0], *shape[2:]) == (sequences, width, width)
        return axis == 0 and (shape[:-1][:2] == (sequences, width) or shape[:-1][:1] == (sequences * width,))

    def hash(
        self, kind: str, shape: Shape, axis: int | None, device: torch.device, packed: PackedTokens | None
    ) -> tuple[Tensor, Tensor]:
        """Packed tokens get the coordinates that they would have in the padded batch."""
        if device not in self.keys:
            self.keys[device] = self.keys[torch.device("cpu")].to(device, non_blocking=device.type == "cuda")
        keys, last = self.keys[device], len(shape) - 1

        def along(values: Tensor, *axes: int) -> Tensor:
            return values.reshape([size if number in axes else 1 for number, size in enumerate(shape)])

        def count(size: int) -> Tensor:
            return torch.arange(size, dtype=torch.int32, device=device)

        columns = count(shape[-1]) if shape and axis != last else 0
        if axis is None:
            rows, done = keys[1], []
        elif packed:
            done = [0, 2] if kind == ATTENTION else [0, 1] if shape[:2] == packed.rows.shape else [0]
            owners, positions = (x[:, packed.attending].to(device) for x in (packed.rows, packed.positions))
            rows = self.spread(keys[2:], packed.padded_rows, 0)[owners.clamp(min=0)]
            rows = along(rows + positions.int() * stride(done[-1]), *done)
            columns = along(positions.int(), 0, last) if kind == ATTENTION else columns
        else:
            rows, done = along(self.spread(keys[2:], shape[axis], axis), axis), [axis]
        for other in range(last):
            if other not in done:
                rows = rows + along(count(shape[other]) * stride(other), other)
        return mix(rows), mix(keys[0] + columns * stride(last)) | 1

    def spread(self, keys: Tensor, size: int, axis: int) -> Tensor:
        """A key for each place on the examples' axis, where one may have several: texts, heads or windows."""
        if size == self.examples:
            return keys
        places = torch.arange(size // self.examples, dtype=torch.int32, device=keys.device)
        spread = keys[:, None] + places * stride(axis)
        return (spread.T if self.layout.stacked else spread).flatten()
