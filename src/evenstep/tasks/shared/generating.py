"""Decoding that gives the same text whatever else is in the batch: what seq2seq and chat share."""

import logging
from typing import Any

from torch import Tensor, nn

from evenstep.readers import Row
from evenstep.tasks.base import Prediction
from evenstep.tasks.shared.text import TextTask

logger = logging.getLogger(__name__)


class GeneratingTask(TextTask):
    report_kind = "text"
    ends: list[int]

    @property
    def generates(self) -> bool:  # type: ignore[override]
        return self.config.max_new_tokens > 0

    @property
    def new_tokens(self) -> int:
        """--max_new_tokens, as far as the model has positions for them."""
        room = self.positions and (self.positions // 2 if self.causal else self.positions - 1)
        return min(self.config.max_new_tokens, room or self.config.max_new_tokens)

    def build_model(self) -> nn.Module:
        model: Any = super().build_model()
        own = model.generation_config.eos_token_id
        self.ends = sorted({self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})
        return model

    def generate(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The new tokens of each example, greedily or by beam search, and never by sampling."""
        if not self.generates:
            return inputs["input_ids"][:, :0]
        tokens = model.generate(
            **inputs,
            do_sample=False,
            num_beams=self.config.num_beams,
            max_new_tokens=self.new_tokens,
            max_length=None,
            eos_token_id=self.ends,
            pad_token_id=self.tokenizer.pad_token_id,
            use_cache=True,
            synced_gpus=False,
        )
        return tokens[:, inputs["input_ids"].shape[1] if self.causal else 1 :]

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        tokens = predicted[0]
        length = next((index for index, token in enumerate(tokens) if token in self.ends), len(tokens))
        text = self.tokenizer.decode(tokens[:length], skip_special_tokens=True).strip()
        line: Prediction = {"prediction": text if self.generates else None}
        if "label" in row:
            line["label"] = row["label"]
        if self.generates and length >= self.new_tokens - 1:  # some models force an end into the last place
            line["hit_length_limit"] = True
        return line

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        if not self.generates:
            return {}
        cut_off = sum("hit_length_limit" in line for line in lines)
        if cut_off:
            logger.warning(f"{cut_off:,} of {len(lines):,} outputs hit the length limit, --max_new_tokens.")
        return super().measure(lines, loss) | {"hit_length_limit": cut_off}
