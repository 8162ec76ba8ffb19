"""A large model's probes run one layer of each kind. On the host, all of them would take minutes."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from evenstep.lib.layers import layers_of

LARGE = 100e6  # weights in the layers
LAYER_NUMBER = re.compile(r"(layer|block)_(idx|id|index|num|number)")
PLAIN = (bool, int, float, str, tuple, list, dict, set, type(None))


def repeated_layers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each layer that a probe skips, the first that is built alike. A list's last one always runs."""
    layers, repeats = set(layers_of(model)), {}
    if sum(weight.numel() for layer in layers for weight in layer.parameters()) < LARGE:
        return {}
    for stack in (
        part for part in model.modules() if isinstance(part, nn.ModuleList) and set(part) <= layers
    ):
        firsts: dict[str, nn.Module] = {}
        for number, layer in enumerate(list(stack)[:-1]):
            if (first := firsts.setdefault(kind_of(layer, number, len(stack)), layer)) is not layer:
                repeats[layer] = first
    return repeats


def kind_of(layer: nn.Module, number: int, depth: int) -> str:
    """All that can be seen of a layer, except its number and the values of its weights."""
    facts: list[Any] = [(name, w.shape, w.dtype, w.requires_grad) for name, w in layer.named_parameters()]
    for part in layer.modules():
        public = {name: value for name, value in vars(part).items() if not name.startswith("_")}
        settings = (value for name, value in public.items() if not LAYER_NUMBER.fullmatch(name))
        facts += [type(part), *(value if isinstance(value, PLAIN) else type(value) for value in settings)]
        # A config lists what differs by layer, such as which ones attend within a window.
        listed = getattr(public.get("config"), "__dict__", {}).values()
        facts += [
            values[number] for values in listed if isinstance(values, list | tuple) and len(values) == depth
        ]
    return re.sub(rf"(?<=\w)\.{number}\.(?=[^\W\d])", ".", repr(facts))  # an adapter knows its own path


@contextmanager
def abridged(model: nn.Module) -> Iterator[None]:
    """Within it, a repeated layer hands its input on, with whatever else the first of its kind returned."""
    repeats, outputs = repeated_layers(model), {}

    def remember(first: nn.Module, args: Any, output: Any) -> None:
        outputs[first] = output

    def skip(first: nn.Module, plain: Callable, *args: Any, **kwargs: Any) -> Any:
        output = outputs.get(first)
        hidden = output[0] if type(output) is tuple and output else output
        if not (isinstance(hidden, Tensor) and args and getattr(args[0], "shape", None) == hidden.shape):
            return plain(*args, **kwargs)
        return (args[0], *output[1:]) if type(output) is tuple else args[0]

    with ExitStack() as undo:
        for first in set(repeats.values()):
            undo.enter_context(first.register_forward_hook(remember))
        for layer, first in repeats.items():
            if "forward" not in vars(layer):
                layer.forward = partial(skip, first, layer.forward)
                undo.callback(delattr, layer, "forward")
        yield
