"""No padding: examples are joined into sequences, kept apart by position ids and a block-diagonal mask.

Only the stack of layers sees the packed sequences. Its output is put back in the padded shape, so that
heads, poolers and losses need not know.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep.bases.fast.attention import Spans, register_attention
from evenstep.bases.fast.probing import SHORT, Unfit, alike, probe_inputs, stack_of
from evenstep.lib.extensions import PackedTokens
from evenstep.lib.shapes import deal, round_up, widest, work

LONG_ENOUGH_TO_SPLIT = 48  # mean length; below it, a call for each example costs more than it saves
WIDTH_STEP = 64  # off the CPU, where kernels keep a plan or buffers for each shape


def fill_sequences(lengths: list[int], step: int) -> tuple[list[list[int]], int]:
    """Each sequence's examples, and its width. Few sequences fill more evenly; many keep attention cheap."""

    def attempt(count: int) -> tuple[list[list[int]], int]:
        sequences = deal(lengths, count)
        return sequences, round_up(widest(sequences, lengths), step)

    most = min(len(lengths), -(-sum(lengths) // max(*lengths, 32)))
    counts = sorted({max(1, round(most * fraction)) for fraction in (1, 0.9, 0.75, 0.6, 0.5, 0.35, 0.25)})
    return min(map(attempt, counts), key=lambda filled: work(len(filled[0]), filled[1]))


def indices_of(sequences: list[list[int]], width: int, lengths: list[int], padded: int) -> dict[str, Any]:
    """Indices between the padded and the packed shape. Made on the host, so no device is waited for."""
    take = np.zeros((len(sequences), width), dtype=np.int64)
    owner = np.full((len(sequences), width), -1)
    put = np.zeros((len(lengths), padded), dtype=np.int64)
    for number, sequence in enumerate(sequences):
        start = 0
        for example in sequence:
            span = np.arange(lengths[example])
            take[number, start + span] = example * padded + span
            owner[number, start + span] = example
            put[example, span] = number * width + start + span
            start += len(span)
    indices = {"take": take, "owner": owner, "put": put}
    return {name: torch.from_numpy(array) for name, array in indices.items()}


def indices_in_shape(mask: Tensor, count: int, width: int) -> dict[str, Any] | None:
    """For a fixed shape. None if the examples don't fit, as when a task understates their lengths."""
    lengths = mask.sum(dim=1).tolist()
    sequences = deal(lengths, count)
    if widest(sequences, lengths) > width:
        return None
    return indices_of(sequences, width, lengths, mask.shape[1])


@dataclass
class Packing:
    """How one kind of model takes packed sequences."""

    causal: bool
    first_position: int
    on_cpu: bool
    varlen: bool = False
    head_sizes: set[int] = field(default_factory=set)
    """Those that attention.py has met. If none, the model's attention is its own, and reads the mask."""

    def indices(self, lengths: list[int], padded: int) -> dict[str, Any]:
        """The `places` of a batch, for `run`."""
        one_by_one = self.on_cpu and bool(self.head_sizes) and np.mean(lengths) >= LONG_ENOUGH_TO_SPLIT
        if one_by_one:
            sequences, width = [list(range(len(lengths)))], sum(lengths)
        else:
            sequences, width = fill_sequences(lengths, 1 if self.on_cpu else WIDTH_STEP)
        own = ([lengths[example] for example in sequence] for sequence in sequences)
        spans = [span for examples in own for span in (*examples, width - sum(examples)) if span]
        bounds = torch.tensor(np.cumsum([0, *spans]), dtype=torch.int32)
        attending = {"lengths": spans, "bounds": bounds, "one_by_one": bool(one_by_one)}
        return indices_of(sequences, width, lengths, padded) | {"spans": attending}

    def run(self, model: nn.Module, inputs: dict[str, Tensor], places: dict[str, Any], **kwargs: Any) -> Any:
        """As `model(**inputs, **kwargs)`, except at padded positions."""
        take, owner, put = places["take"], places["owner"], places["put"]
        packed = {name: value.flatten()[take] for name, value in inputs.items() if name != "attention_mask"}
        visible = owner[:, None, :, None] == owner[:, None, None, :]
        visible = visible.tril() if self.causal else visible
        tokens = PackedTokens(owner, take % put.shape[1], len(put))
        if "spans" in places:
            settings: Any = {"causal": self.causal, "varlen": self.varlen, "head_sizes": self.head_sizes}
            visible.spans = Spans(**places["spans"], **settings, tokens=tokens)

        def unpack(module: nn.Module, args: Any, output: Any) -> Any:
            PackedTokens.running = None
            hidden = output.last_hidden_state.flatten(0, 1)
            output.last_hidden_state = hidden.index_select(0, put.flatten()).unflatten(0, put.shape)
            return output

        positions = tokens.positions + self.first_position
        try:
            PackedTokens.running = tokens
            with stack_of(model).register_forward_hook(unpack):
                return model(**packed, attention_mask=visible, position_ids=positions, **kwargs)
        finally:
            PackedTokens.running = None


def probe_packing(model: Any, longest: int, *, causal: bool, on_cpu: bool) -> Packing:
    """The way of packing that gives this model's own outputs, up to a length. `model` is in eval mode."""
    if model.config._attn_implementation != "sdpa":  # the others read a mask of booleans differently
        raise Unfit("the model doesn't use torch's attention")
    register_attention()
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
