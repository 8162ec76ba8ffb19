"""No padding: examples are joined into sequences, kept apart by position ids and a block-diagonal mask.

Only the stack of layers sees the packed sequences. Its output is put back in the padded shape, so that
heads, poolers and losses need not know.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep.fast.probing import SHORT, Unfit, alike, probe_inputs, stack_of

PACKING = "packing"
ATTENTION_PARITY = 1500  # the length at which attention costs about as much as the rest of a layer
LONG_ENOUGH_TO_SPLIT = 48  # mean length; below it, a call for each example costs more than it saves


def fill_sequences(lengths: list[int]) -> list[list[int]]:
    """The examples of each sequence. Few sequences fill more evenly, and many keep attention cheap."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)

    def attempt(count: int) -> tuple[float, list[list[int]]]:
        sequences: list[list[int]] = [[] for _ in range(count)]
        used = [0] * count
        for example in order:
            emptiest = used.index(min(used))
            sequences[emptiest].append(example)
            used[emptiest] += lengths[example]
        return count * max(used) * (1 + max(used) / ATTENTION_PARITY), sequences

    most = min(len(lengths), -(-sum(lengths) // max(*lengths, 32)))
    counts = {max(1, round(most * share)) for share in (1, 0.9, 0.75, 0.6, 0.5, 0.35, 0.25)}
    return min(attempt(count) for count in counts)[1]


def indices_of(sequences: list[list[int]], lengths: list[int], padded_length: int) -> dict[str, Any]:
    """Indices between the padded and the packed shape. Made on the host, so no device is waited for."""
    width = max(sum(lengths[example] for example in sequence) for sequence in sequences)
    take = np.zeros((len(sequences), width), dtype=np.int64)
    owner = np.full((len(sequences), width), -1)
    put = np.zeros((len(lengths), padded_length), dtype=np.int64)
    for number, sequence in enumerate(sequences):
        start = 0
        for example in sequence:
            span = np.arange(lengths[example])
            take[number, start + span] = example * padded_length + span
            owner[number, start + span] = example
            put[example, span] = number * width + start + span
            start += len(span)
    indices = {"take": take, "owner": owner, "put": put}
    return {name: torch.from_numpy(array) for name, array in indices.items()}


class SplittingMask(Tensor):
    """The mask of one packed sequence. In torch's attention, it has each example attend on its own.

    That skips the masked blocks, which a CPU would compute in full. To anything else it is a plain mask.
    """

    lengths: list[int]
    causal: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask")
        with torch._C.DisableTorchFunctionSubclass():
            if func is not nn.functional.scaled_dot_product_attention or mask is None or len(args) != 3:
                return func(*args, **kwargs)
            kwargs = kwargs | {"attn_mask": None, "is_causal": mask.causal}
            examples = zip(*(tensor.split(mask.lengths, dim=2) for tensor in args))
            return torch.cat([func(*example, **kwargs) for example in examples], dim=2)


@dataclass(frozen=True)
class Packing:
    """How one kind of model takes packed sequences."""

    causal: bool
    first_position: int
    on_cpu: bool

    def indices(self, lengths: list[int], padded_length: int) -> dict[str, Any]:
        """The `places` of a batch, for `run`."""
        if self.on_cpu and sum(lengths) >= LONG_ENOUGH_TO_SPLIT * len(lengths):
            return indices_of([list(range(len(lengths)))], lengths, padded_length) | {"splits": lengths}
        return indices_of(fill_sequences(lengths), lengths, padded_length)

    def run(self, model: nn.Module, inputs: dict[str, Tensor], places: dict[str, Any], **kwargs: Any) -> Any:
        """As `model(**inputs, **kwargs)`, except at padded positions."""
        take, owner, put = places["take"], places["owner"], places["put"]
        packed = {name: value.flatten()[take] for name, value in inputs.items() if name != "attention_mask"}
        visible = owner[:, None, :, None] == owner[:, None, None, :]
        visible = visible.tril() if self.causal else visible
        if "splits" in places:
            visible = visible.as_subclass(SplittingMask)
            visible.lengths, visible.causal = places["splits"], self.causal

        def unpack(module: nn.Module, args: Any, output: Any) -> Any:
            hidden = output.last_hidden_state.flatten(0, 1)
            output.last_hidden_state = hidden.index_select(0, put.flatten()).unflatten(0, put.shape)
            return output

        positions = take % put.shape[1] + self.first_position
        with stack_of(model).register_forward_hook(unpack):
            return model(**packed, attention_mask=visible, position_ids=positions, **kwargs)


def probe_packing(model: Any, longest: int, *, causal: bool, on_cpu: bool) -> Packing:
    """The way of packing that gives this model's own outputs, up to a length. `model` is in eval mode."""
    if model.config._attn_implementation != "sdpa":  # the others read a mask of booleans differently
        raise Unfit("the model doesn't use torch's attention")
    after_padding = (getattr(model.config, "pad_token_id", None) or 0) + 1  # where RoBERTa's positions start
    for first_position in (0, after_padding):
        packing = Packing(causal, first_position, on_cpu)
        if all(packs_exactly(packing, model, length) for length in sorted({SHORT, max(longest, SHORT)})):
            return packing
    raise Unfit("it changes the model's outputs")


def packs_exactly(packing: Packing, model: Any, longest: int) -> bool:
    inputs, lengths = probe_inputs(model, longest)
    places, real = packing.indices(lengths, longest), inputs["attention_mask"].bool()
    rows = [ids[None, :length] for ids, length in zip(inputs["input_ids"], lengths)]
    own = [model.base_model(input_ids=ids).last_hidden_state[0] for ids in rows]
    if not alike(packing.run(model.base_model, inputs, places).last_hidden_state[real], torch.cat(own)):
        return False
    if packing.causal:
        return True
    # A head that looks at the mask or at the token ids would see the packed ones.
    plain, packed = model(**inputs)[0], packing.run(model, inputs, places)[0]
    return alike(packed[real], plain[real]) if plain.shape[:2] == real.shape else alike(packed, plain)
