"""Puts the stand-ins in torch's place for a micro-batch, and notices any draw that gets past them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from evenstep.engine.randomness.draws import Draws, NotKeyed
from evenstep.engine.randomness.generators import HostState
from evenstep.engine.randomness.hashing import name_key
from evenstep.engine.randomness.stand_ins import STAND_INS


class Keying(TorchFunctionMode):
    def __init__(self, draws: Draws, device_state: Callable[[], Any]) -> None:
        super().__init__()
        self.draws, self.device_state = draws, device_state
        self.escaped = False  # whether the last micro-batch made a draw that isn't keyed

    @contextmanager
    def following(self, model: nn.Module, names: Collection[str] | None = None) -> Iterator[None]:
        """Within it, `draws` knows which of these modules is running. Unset: of all."""
        running = self.draws.running = [("", name_key(""))]
        with ExitStack() as hooks:
            for name, part in model.named_modules(prefix="model"):
                if names is None or name in names:
                    entering = partial(enter, running, (name, name_key(name)))
                    hooks.enter_context(part.register_forward_pre_hook(entering))
                    hooks.enter_context(part.register_forward_hook(partial(leave, running), always_call=True))
            yield

    @contextmanager
    def micro_batch(self, keys: Tensor | None) -> Iterator[None]:
        """Around the forward and the backward pass. Without keys, it only watches the generators."""
        self.draws.begin(torch.empty(2) if keys is None else keys)
        self.escaped, host, device = False, HostState(), self.device_state()
        with nullcontext() if keys is None else self:
            yield
        self.escaped |= host.has_changed(len(self.draws.by_ticket)) or device != self.device_state()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in STAND_INS:
            given = {name: value for name, value in kwargs.items() if name not in ("generator", "out")}
            if kwargs.get("generator") is None and kwargs.get("out") is None:
                try:
                    return STAND_INS[func](self.draws, *args, **given)
                except NotKeyed:
                    pass
            self.escaped = True
        elif func is Tensor.backward and not kwargs["inputs"]:
            return self.backward(*args, **kwargs)
        return func(*args, **kwargs)

    def backward(self, loss: Tensor, gradient: Tensor | None, inputs: None, **options: Any) -> None:
        """With the mode still on, since gradient checkpointing draws again. torch lets an edge through."""
        edge, gradient = get_gradient_edge(loss), torch.ones_like(loss) if gradient is None else gradient
        self.draws.in_backward = True
        with self:
            torch.autograd.backward([edge], [gradient], **options)
        self.draws.in_backward = False


def enter(running: list, place: tuple[str, int], module: nn.Module, args: Any) -> None:
    running.append(place)


def leave(running: list, module: nn.Module, args: Any, output: Any) -> None:
    running.pop()
