"""Whether a task and its model can decode in fixed shapes."""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from evenstep.bases.fast.decoding import HostSearch, StaticDecoder
from evenstep.bases.fast.probing import Unfit, alike, probe_inputs
from evenstep.lib.model_files import only_errors_logged
from evenstep.task import Data

TOKENS = 3  # one from the prompt, and two whose steps can be compared


def require_shared_decoding(task: Any, model: nn.Module, example: Data) -> None:
    """Raises Unfit unless `predict` leaves the model to the task's `generate`. The model isn't run."""

    def refuse(module: nn.Module, args: Any) -> None:
        raise Unfit("the task's `predict` runs the model by itself")

    echo = SimpleNamespace(generate=lambda input_ids, **_: input_ids[:, :1])
    with ExitStack() as undo:
        for part in model.modules():
            undo.enter_context(part.register_forward_pre_hook(refuse))
        task.fast_paths.searcher = lambda *_: echo
        undo.callback(setattr, task.fast_paths, "searcher", None)
        task.predict(model, None, task.collate([example], None))


def probe_decoding(model: Any, longest: int) -> None:
    """Raises unless a padded prompt gets the logits of the model's own `generate`, by steps that are alike.

    The cache is as long as the run's `longest`, since some models take its end for the present position.
    """
    inputs, lengths = probe_inputs(model)
    ids, mask = inputs["input_ids"][1:2], inputs["attention_mask"][1:2]
    alone = {"input_ids": ids[:, : lengths[1]], "attention_mask": mask[:, : lengths[1]]}
    if not model.config.is_encoder_decoder:
        ids, mask = (one.roll(-lengths[1], dims=1) for one in (ids, mask))  # to pad on the left
    settings = dict.fromkeys(("min_new_tokens", "max_new_tokens"), TOKENS)
    settings |= dict.fromkeys(("use_cache", "output_logits", "return_dict_in_generate"), True)
    decoder = RecordedDecoder(model, ids, mask, max(TOKENS, longest - ids.shape[1]))
    with only_errors_logged():
        own = model.generate(**alone, **settings)
        if not holds_keys_and_values(own.get(decoder.cache_name)):
            raise Unfit("the model has no static cache")
        ours = HostSearch(decoder).generate(**alone, **settings)
    if not alike(torch.cat(ours.logits), torch.cat(own.logits)):
        raise Unfit("the model gives other logits with padding and a static cache")
    if decoder.graphs[-1] != decoder.graphs[-2]:
        raise Unfit("the model's step changes from one token to the next")


def holds_keys_and_values(cache: Any) -> bool:
    """In every layer that the probe has run. A recurrent model, such as Mamba, holds a state instead."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return all(hasattr(layer, "keys") for layer in layers) and any(one.keys is not None for one in layers)


class RecordedDecoder(StaticDecoder):
    graphs: tuple[list[str], ...] = ()

    def step(self, ids: Tensor) -> Tensor:
        with Recording() as recording:
            self.graphs += (recording.operations,)
            return super().step(ids)


class Recording(TorchFunctionMode):
    """Notes what a compiler would see: each operation, its shapes and its Python numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.operations.append(repr(tree_map_only(Tensor, Tensor.size, (func, args, kwargs, result))))
        return result
