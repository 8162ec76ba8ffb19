"""The fast paths of a TextTask: which of them suit its model, and what each adds to a batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.fast.attention import VARLEN, probe_varlen
from evenstep.bases.fast.decoding import HostSearch, StaticDecoder
from evenstep.bases.fast.decoding_probe import probe_decoding, require_shared_decoding
from evenstep.bases.fast.first_token import only_at, probe_first_token
from evenstep.bases.fast.gelu import replace_gelus
from evenstep.bases.fast.lm_head import (
    UNEQUAL_WEIGHTS,
    ChunkedHead,
    LossWithoutLogits,
    predicting,
    probe_head,
    require_at_once,
    require_plain_cross_entropy,
)
from evenstep.bases.fast.packing import Packing, indices_in_shape, probe_packing
from evenstep.bases.fast.probing import SHORT, Unfit, trying
from evenstep.bases.lora import without_adapters
from evenstep.lib.extensions import CHUNKED_HEAD, DECODING, PACKING, Conditions, FastPaths
from evenstep.lib.shapes import Shape
from evenstep.task import Batch


@dataclass
class TextPaths(FastPaths):
    fixed_shapes: bool = False
    packing: Packing | None = None
    chunked_head: Callable[[nn.Module, Batch], LossWithoutLogits] | None = None
    first_token_linears: Sequence[str] = ()
    unread: dict[str, Tensor] = field(default_factory=dict)
    searcher: Callable[[nn.Module, Tensor, Tensor, int], Any] | None = None
    """Gives what to call `generate` on, in place of the model."""

    def search_on_host(self, model: nn.Module, ids: Tensor, mask: Tensor, new_tokens: int) -> HostSearch:
        return HostSearch(StaticDecoder(model, ids, mask, new_tokens, self.run_graph))

    def require_alike_weights(self, are_alike: Tensor) -> None:
        """For the chunked head. To read it at once would break a TPU's graph in two."""
        if self.fixed_shapes:
            self.unread[UNEQUAL_WEIGHTS] = self.unread.get(UNEQUAL_WEIGHTS, 1) * are_alike.float()
        else:
            require_at_once(are_alike)

    def unread_checks(self) -> dict[str, Tensor]:
        checks, self.unread = self.unread, {}
        return checks

    def packed(self, lengths: list[int], width: int, fixed_length: int | None) -> Batch:
        """The indices to pack a padded batch, if that saves anything. For a fixed shape, see `complete`."""
        is_later = fixed_length and self.fixed_shapes
        if self.packing and self.packs and min(lengths) < max(lengths) and not is_later:
            return {"packed": self.packing.indices(lengths, width)}
        return {}

    def complete(self, batch: Batch, shape: Shape | None = None, real: int | None = None) -> Batch:
        if shape and shape.packed and "inputs" in batch:
            places = indices_in_shape(batch["inputs"]["attention_mask"], *shape.packed)
            batch = batch | {"packed": places} if places else batch
        if self.chunked_head:  # dummy examples have weight 0, so their targets are left out
            size = shape and (self.packed_size(batch) or batch["labels"].numel())
            batch = batch | predicting(batch["labels"][:real], size or None)
        return batch

    def packed_size(self, batch: Batch) -> int | None:
        return batch["packed"]["take"].numel() if "packed" in batch else None

    def skipping_tokens(self, model: nn.Module, batch: Batch) -> AbstractContextManager:
        """In it, a classifier's last layer computes only each example's first token."""
        if not self.first_token_linears:
            return nullcontext()
        ids = batch["inputs"]["input_ids"]
        if "packed" in batch:
            firsts = batch["packed"]["put"][:, 0]
        else:
            firsts = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
        return only_at(firsts, model, self.first_token_linears)


def choose_fast_paths(task: Any, model: nn.Module, conditions: Conditions) -> None:
    """Fill the task's `fast_paths`. Each probe runs with the paths before it already on."""
    paths, inner = task.fast_paths, without_adapters(model)
    replace_gelus(model, conditions.on_cpu)
    if task.may_pack:
        with trying(PACKING, paths.outcomes, model):
            if task.model_aux_loss:
                raise Unfit("the model's own loss needs its own mask")
            # The engine tries packing again on the longest row, but a stream's hasn't been seen yet.
            length = task.max_length if task.config.streaming else SHORT
            paths.packing = probe_packing(inner, length, causal=task.causal, on_cpu=conditions.on_cpu)
    on_gpu = not (conditions.on_cpu or conditions.fixed_shapes)
    if paths.packing and conditions.device and on_gpu and task.frozen_type != torch.float32:
        with trying(VARLEN, paths.outcomes, model):
            probe_varlen(paths.packing.head_sizes, conditions.device, task.frozen_type, causal=task.causal)
            paths.packing.varlen = True
    if task.may_skip_tokens:
        with trying("first tokens only", paths.outcomes, model):
            if conditions.recomputes:
                raise Unfit("gradient checkpointing would run the last layer again in full")
            paths.first_token_linears = probe_first_token(inner)
    if task.may_chunk_logits:
        with trying(CHUNKED_HEAD, paths.outcomes, model):
            if task.model_aux_loss:
                raise Unfit("the model's own loss needs whole logits")
            require_plain_cross_entropy(task, model, conditions.load_example())
            probe_head(inner, lambda inputs: task.logits(model, {"inputs": inputs}))
            paths.chunked_head = ChunkedHead(task.run, paths.require_alike_weights)
    if task.generates and conditions.fixed_shapes:
        with trying(DECODING, paths.outcomes, model):
            require_shared_decoding(task, model, conditions.load_example())
            probe_decoding(model, task.new_tokens + (task.prompt_length if task.causal else 0))
            paths.searcher = paths.search_on_host
