"""Decoding that gives the same text whatever else is in the batch: what the language tasks share."""

import copy
import logging
from functools import cached_property
from typing import Any

import torch
import transformers
import yaml
from torch import Tensor, nn

from evenstep.bases.text import TextTask
from evenstep.lib.errors import UserError, listing
from evenstep.lib.model_files import only_errors_logged
from evenstep.lib.readers import Row
from evenstep.lib.tensors import pad
from evenstep.task import Data, Prediction

logger = logging.getLogger(__name__)

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
UNREMARKABLE = ("bos_token_id", "decoder_start_token_id", "use_cache", "transformers_version")


class GeneratingTask(TextTask):
    report_kind = "text"
    predicts_labels = True
    continues_text = False
    """Whether the output goes on from the prompt's last character, so that its opening space matters."""

    @property
    def generates(self) -> bool:  # type: ignore[override]
        return self.config.max_new_tokens > 0

    @property
    def new_tokens(self) -> int:
        """--max_new_tokens, as far as there are positions. Prompts are cut for them, but not below half."""
        if not self.positions:
            return self.config.max_new_tokens
        for_prompts = min(self.max_length, self.positions - self.positions // 2) if self.causal else 1
        return min(self.config.max_new_tokens, self.positions - for_prompts)

    @property
    def prompt_length(self) -> int:
        """The most tokens of a causal model's prompt, which must leave room for the new ones."""
        return min(self.max_length, self.positions - self.new_tokens) if self.positions else self.max_length

    def collate_prompts(self, examples: list[Data], length: int | None) -> dict[str, Tensor]:
        """Padded on the left, since decoding goes on from the last position."""
        prompts = [example["prompt"] for example in examples]
        length = length and min(length, self.prompt_length)  # a fixed shape must leave room for new tokens
        return {
            "input_ids": pad(prompts, self.tokenizer.pad_token_id, length, left=True),
            "attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, length, left=True),
        }

    @cached_property
    def inherited(self) -> Any:
        """The model's own generation config."""
        if self.follows_tokenizer:
            return transformers.GenerationConfig.from_model_config(self.model_config)
        return self.files.load_generation_config()

    @cached_property
    def ends(self) -> list[int]:
        """The tokens at which generation stops."""
        own = self.inherited.eos_token_id
        return sorted({*self.end_tokens(), *(own if isinstance(own, list) else [own])} - {None})

    def end_tokens(self) -> list[Any]:
        return [self.tokenizer.eos_token_id]

    def fixed_settings(self) -> dict[str, Any]:
        """The settings that override the model's own. A run decodes greedily or by beam search."""
        tokens = {"eos_token_id": self.ends, "pad_token_id": self.tokenizer.pad_token_id}
        search = {"do_sample": False, "num_beams": self.config.num_beams, "num_return_sequences": 1}
        length = {"max_new_tokens": self.new_tokens, "max_length": None}
        return tokens | (search | length | dict.fromkeys(SAMPLING) if self.generates else {})

    def load_model(self, dtype: torch.dtype | str, settings: dict[str, Any]) -> Any:
        """The generation config goes on the model, so that it is saved as it was used."""
        model, fixed = super().load_model(dtype, settings), self.fixed_settings()
        generation = model.generation_config = copy.deepcopy(self.inherited)
        for setting in self.config.generation_settings or ():
            name, equals, value = setting.partition("=")
            if not equals or name in fixed or name not in vars(generation):
                raise UserError(
                    f"--generation_settings {setting}: write name=value, with a name of transformers' "
                    f"GenerationConfig. The run itself sets {listing(fixed, 7)}."
                )
            setattr(generation, name, yaml.safe_load(value))
        vars(generation).update(fixed, _from_model_config=False)
        if self.generates:
            self.decided["Decoding"] = self.describe_decoding(generation, hidden=(*fixed, *UNREMARKABLE))
        return model

    def describe_decoding(self, generation: Any, hidden: tuple[str, ...]) -> str:
        others = sorted(
            f"{name}={value}"
            for name, value in generation.to_diff_dict().items()
            if name not in hidden and not name.startswith(("_", "output_"))
        )
        stops = f"up to {listing(self.tokenizer.convert_ids_to_tokens(self.ends))}"
        if self.new_tokens < self.config.max_new_tokens:
            stops += f", or {self.describe_room()}"
        return f"{stops}; {' '.join(others)} (--generation_settings changes these)" if others else stops

    def describe_room(self) -> str:
        beside = f" beside prompts of {self.prompt_length:,} (--max_length)" if self.causal else ""
        return f"the {self.new_tokens:,} new tokens that the model has room for{beside}"

    def generate(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The new tokens of each example."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        if not self.generates:
            return ids[:, :0]
        if not self.fast_paths.searcher:
            return self.search(model, ids, mask)
        tokens = self.search(model, ids.cpu(), mask.cpu())
        unused = self.new_tokens - tokens.shape[1]  # the result keeps one shape too
        return nn.functional.pad(tokens, (0, unused), value=self.ends[0]).to(ids.device)

    def search(self, model: Any, ids: Tensor, mask: Tensor) -> Tensor:
        if self.sees_padding(model.generation_config):
            alone = [
                self.decoded(self.searcher(model, one, real), one[real.bool()][None])[0]
                for one, real in zip(ids.split(1), mask.split(1))
            ]
            return nn.utils.rnn.pad_sequence(alone, True, self.ends[0])
        if self.causal:  # a repetition penalty sees the padding, so pad with a token that the prompt has
            ids = ids.where(mask.bool(), ids[:, -1:])
        return self.decoded(self.searcher(model, ids, mask), ids, mask)

    def sees_padding(self, settings: Any) -> bool:
        """Whether a setting would take the padding for a part of the prompt."""
        if settings.encoder_no_repeat_ngram_size or settings.encoder_repetition_penalty not in (None, 1):
            return True
        return self.causal and bool(settings.min_length or settings.no_repeat_ngram_size)

    def searcher(self, model: Any, ids: Tensor, mask: Tensor) -> Any:
        """The model or, on a TPU, a stand-in that has it continue these padded prompts in fixed shapes."""
        stand_in = self.fast_paths.searcher
        return stand_in(model, ids, mask, self.new_tokens) if stand_in else model

    def decoded(self, model: Any, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = torch.ones_like(ids) if mask is None else mask
        with only_errors_logged():
            tokens = model.generate(input_ids=ids, attention_mask=mask, use_cache=True, synced_gpus=False)
        return tokens[:, ids.shape[1] if self.causal else 1 :]

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        tokens = predicted[0]
        length = next((index for index, token in enumerate(tokens) if token in self.ends), len(tokens))
        line: Prediction = {"prediction": self.text_of_tokens(tokens[:length]) if self.generates else None}
        if "label" in row:
            line["label"] = row["label"]
        if self.generates and length >= self.new_tokens - 1:  # some models force an end into the last place
            line["hit_length_limit"] = True
        return line

    def text_of_tokens(self, tokens: list[int]) -> str:
        if not self.continues_text:
            return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        word = self.tokenizer.encode("a", add_special_tokens=False)  # some drop the space at a text's start
        before, whole = (
            self.tokenizer.decode(ids, skip_special_tokens=True) for ids in (word, word + tokens)
        )
        return whole.removeprefix(before)

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        if not self.generates:
            return super().measure([line for line in lines if line.get("prediction") is not None], loss)
        cut_off = sum("hit_length_limit" in line for line in lines)
        if cut_off and not self.continues_text:  # which is meant to run to the limit
            limit = (
                self.describe_room() if self.new_tokens < self.config.max_new_tokens else "--max_new_tokens"
            )
            logger.warning(f"{cut_off:,} of {len(lines):,} outputs hit the length limit, {limit}.")
        return super().measure(lines, loss) | {"hit_length_limit": cut_off}

    def loading_code(self) -> list[str]:
        lines = super().loading_code()
        if self.saves_adapter:  # which would otherwise decode as its base does
            own = "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)"
            lines.insert(next(i for i, line in enumerate(lines) if line.startswith("model =")), own)
        return lines
