"""Most classifiers read only each example's first token, so their last layer can skip the others.

It still needs every token's key and value. Its other products, five sixths of its work, are skipped.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.fast.probing import Unfit, alike, probe_inputs, stack_of


@contextmanager
def only_at(places: Tensor, model: nn.Module, names: Sequence[str], elsewhere: float = 0) -> Iterator[None]:
    """The named Linears of the stack compute only these places, counted through all sequences."""
    shapes: list[torch.Size] = []

    def select(linear: nn.Module, args: tuple[Tensor]) -> Tensor:
        shapes.append(args[0].shape[:2])
        return args[0].flatten(0, 1).index_select(0, places)

    def put_back(linear: nn.Module, args: Any, output: Tensor) -> Tensor:
        shape = shapes.pop()
        whole = output.new_full((shape.numel(), output.shape[1]), elsewhere)
        return whole.index_copy_(0, places, output).unflatten(0, shape)

    with ExitStack() as hooks:
        for name in names:
            linear = stack_of(model).get_submodule(name)
            hooks.enter_context(linear.register_forward_pre_hook(select))
            hooks.enter_context(linear.register_forward_hook(put_back))
        yield


def probe_first_token(model: Any) -> list[str]:
    """The last layer's Linears that the logits need at first tokens only. `model` is in eval mode."""
    if model.config._attn_implementation != "sdpa":  # a sparse kind may use other queries on a long row
        raise Unfit("the model doesn't use torch's attention")
    inputs, lengths = probe_inputs(model)
    firsts = torch.arange(len(lengths)) * max(lengths)

    def can_skip(name: str) -> bool:
        # NaN spreads to all that depends on it, even through weights that are still zero.
        with only_at(firsts, model, [name], elsewhere=math.nan):
            return alike(model(**inputs).logits, own)

    own, names = model(**inputs).logits, last_linears(stack_of(model))
    if not (names and can_skip(names[-1])):
        raise Unfit("the head reads other tokens too")
    return [name for name in names if can_skip(name)]


def last_linears(stack: nn.Module) -> list[str]:
    lists = [(name, child) for name, child in stack.named_children() if isinstance(child, nn.ModuleList)]
    name, layers = lists[0]
    parts = layers[-1].named_modules(prefix=f"{name}.{len(layers) - 1}")
    return [name for name, part in parts if type(part) is nn.Linear]
