"""Go on pretraining a BERT on your own text: some tokens are hidden, and the model fills them in.

accelerate launch train.py --config recipes/masked_lm.yaml
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from evenstep import Column, Example, Row, UserError, option
from evenstep.tasks import TextTask, pad

IGNORED = -100


class MaskedLM(TextTask):
    @dataclass
    class Options:
        mlm_probability: float = option(0.15, "The fraction of tokens to predict.", least=0, below=1)

    layouts = ((Column("text", ("text", "sentence", "content"), flag="text_column"),),)
    sample = "sample:workshop.txt"
    default_model = "google/bert_uncased_L-2_H-128_A-2"
    auto_class, pipeline_tag, report_kind = "AutoModelForMaskedLM", "fill-mask", "perplexity"

    def encode(self, row: Row) -> list[Example]:
        """A long text is split into windows. How many tokens are hidden is fixed here; which, in `load`."""
        if self.tokenizer.mask_token_id is None:
            raise UserError(f"The tokenizer of {self.source} has no mask token. Choose a model like BERT.")
        tokens = self.tokenizer(row["text"], verbose=False)
        ids, text = tokens["input_ids"], [i for i, side in enumerate(tokens.sequence_ids()) if side == 0]
        room, examples = self.max_length - (len(ids) - len(text)), []
        for first in range(0, len(text), room):
            part = [ids[place] for place in text[first : first + room]]
            window, hidden = ids[: text[0]] + part + ids[text[-1] + 1 :], self.hidden_among(len(part))
            examples.append(Example({"input_ids": window, "text": (text[0], len(part))}, len(window), hidden))
        return examples

    def hidden_among(self, tokens: int) -> int:
        return max(1, round(self.options.mlm_probability * tokens))

    def load(self, data: dict, rng: np.random.Generator | None) -> dict:
        """`rng` follows from the epoch and the example. In evaluation, the text itself decides the masks."""
        rng, (first, size) = rng or np.random.default_rng(data["input_ids"]), data["text"]
        ids, labels = np.array(data["input_ids"]), np.full(len(data["input_ids"]), IGNORED)
        chosen = first + rng.choice(size, self.hidden_among(size), replace=False)
        labels[chosen] = ids[chosen]
        # As in BERT: 80% become the mask, 10% any token, and 10% stay.
        lot, any_token = rng.random(len(chosen)), rng.integers(len(self.tokenizer), size=len(chosen))
        ids[chosen] = np.select(
            [lot < 0.8, lot < 0.9], [self.tokenizer.mask_token_id, any_token], ids[chosen]
        )
        return {"input_ids": ids, "labels": labels}

    def collate(self, examples: list[dict], length: int | None) -> dict[str, Any]:
        labels = pad([example["labels"] for example in examples], IGNORED, length)
        return self.collate_tokens(examples, length) | {"labels": labels}

    def forward(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return self.logits(model, batch)

    def loss(self, logits: Tensor, batch: dict[str, Any]) -> Tensor:
        labels = batch["labels"]
        losses = nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: dict[str, Any]) -> dict[str, Tensor]:
        right, hidden = logits.argmax(dim=2) == batch["labels"], batch["labels"] != IGNORED
        return {"loss": self.loss(logits, batch), "right": right.sum(dim=1), "hidden": hidden.sum(dim=1)}

    def decode(self, row: Row, predicted: list[Any]) -> dict[str, Any]:
        """A text's prediction is the perplexity of its hidden tokens."""
        total = {key: sum(window[key] for window in predicted) for key in predicted[0]}
        return {"prediction": math.exp(min(total.pop("loss") / total["hidden"], 700))} | total

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        right, hidden = (sum(line.get(key, 0) for line in lines) for key in ("right", "hidden"))
        return {"perplexity": math.exp(min(loss, 700)), "accuracy": right / hidden}

    def show(self, data: dict) -> str:
        return self.mark_targets(data["input_ids"], list(self.load(data, None)["labels"] != IGNORED))
