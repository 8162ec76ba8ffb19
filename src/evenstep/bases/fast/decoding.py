"""Decoding in fixed shapes, for a device that compiles each new one.

transformers' own `generate` searches on the host, so every generation setting works as it does elsewhere.
The device runs only the model: one graph for the prompts, and one that every later token uses again.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticLayer
from transformers.utils import ModelOutput

from evenstep.bases.lora import without_adapters


class StaticDecoder:
    """Runs a model on padded prompts, and then on one token at a time. It takes and gives host tensors."""

    def __init__(
        self, model: nn.Module, ids: Tensor, mask: Tensor, room: int, run_graph: Callable | None = None
    ) -> None:
        """The cache gets `room` for that many new tokens."""
        self.model, self.room, self.run_graph = without_adapters(model), room, run_graph
        self.prompts, self.device = (ids, mask), self.model.device
        self.takes = inspect.signature(self.model.forward).parameters
        self.cache_name = "cache" if "cache" in self.takes else "past_key_values"  # transformers renamed it
        # Given a config, it would have sliding layers, whose shapes change. The mask keeps the window.
        self.cache = DynamicCache()
        self.ids_name, self.mask_name = "input_ids", "attention_mask"
        self.inputs: dict[str, Any] = {}

    def next_logits(self, so_far: Tensor) -> Tensor:
        """`so_far` has a row for each beam, with the tokens that the search has chosen."""
        logits = self.step(so_far[:, -1:]) if self.inputs else self.prefill(so_far)
        if "position_ids" in self.inputs:
            self.inputs["position_ids"] = self.inputs["position_ids"][:, -1:] + 1
        if self.run_graph:  # a read alone would leave the cache to be computed again, in a graph that grows
            self.run_graph()
        return logits.cpu()

    def prefill(self, so_far: Tensor) -> Tensor:
        """Run the prompts, and move their keys and values into a static cache."""
        beams = len(so_far) // len(self.prompts[0])
        ids, mask = (one.repeat_interleave(beams, dim=0).to(self.device) for one in self.prompts)
        if self.model.config.is_encoder_decoder:
            self.inputs = {
                "encoder_outputs": self.model.get_encoder()(input_ids=ids, attention_mask=mask),
                "attention_mask": mask,
                self.cache_name: EncoderDecoderCache(self.cache, DynamicCache()),
            }
            self.ids_name, self.mask_name = "decoder_input_ids", "decoder_attention_mask"
            ids, mask = so_far, torch.ones(so_far.shape, dtype=mask.dtype, device=self.device)
        else:
            optional = {"position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0), "logits_to_keep": 1}
            self.inputs = {name: value for name, value in optional.items() if name in self.takes}
            self.inputs[self.cache_name] = self.cache
        self.inputs[self.mask_name] = mask
        logits = self.step(ids)

        # From here on no shape changes. The causal mask hides the places that are still empty.
        self.inputs[self.mask_name] = nn.functional.pad(mask, (0, self.room), value=1)
        for number, filled in enumerate(self.cache.layers):
            self.cache.layers[number] = FixedLayer(ids.shape[1] + self.room)
            if filled.keys is not None:  # a probe skips layers
                self.cache.update(filled.keys, filled.values, number)
        return logits

    def step(self, ids: Tensor) -> Tensor:
        inputs = self.inputs | {self.ids_name: ids.to(self.device)}
        return self.model(**inputs, use_cache=True).logits[:, -1:]

    def reorder_cache(self, beams: Tensor) -> None:
        """Beam search calls this. All else, such as the mask, is the same for an example's beams."""
        self.cache.reorder_cache(beams.to(self.device))


class FixedLayer(StaticLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, length: int) -> None:
        super().__init__(length)
        # NLLB adds this to int32 positions, which torch_xla can't compile if it is int64.
        self.cumulative_length = torch.tensor(0, dtype=torch.int32)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        # Under autocast a Llama's keys are float32 and its values bf16. transformers 5.15 holds one type.
        return super().update(keys, values.to(keys.dtype), *args, **kwargs)

    def reorder_cache(self, beams: Tensor) -> None:
        """transformers' own would first read the layer's length from the device."""
        self.keys, self.values = self.keys.index_select(0, beams), self.values.index_select(0, beams)


class HostSearch(PreTrainedModel, GenerationMixin):
    """What `generate` takes for a model on the host. It has no weights, and asks a decoder for the logits."""

    device = torch.device("cpu")

    def __init__(self, decoder: StaticDecoder) -> None:
        super().__init__(PreTrainedConfig())
        self.static = decoder  # `generate` would take a `decoder` for a transformers model
        self.config, self.generation_config = decoder.model.config, decoder.model.generation_config

    def generate(self, **arguments: Any) -> Any:
        """The cache, the prompts and the encoder are left to the decoder."""
        arguments |= {"use_cache": False, "cache_implementation": None, "prefill_chunk_size": None}
        if self.config.is_encoder_decoder:
            arguments["encoder_outputs"] = ModelOutput()
        return super().generate(**arguments)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids}

    def forward(
        self, input_ids: Tensor, attention_mask: None = None, encoder_outputs: None = None, **kwargs: Any
    ) -> ModelOutput:
        """`generate` refuses an argument that isn't named here. It takes the decoder for the cache."""
        logits = self.static.next_logits(input_ids)
        return ModelOutput({"logits": logits, self.static.cache_name: self.static})
