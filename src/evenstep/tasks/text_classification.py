"""One text or a pair -> a class, several classes, or numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.data.examples import Example
from evenstep.data.layouts import CLASSIFICATION
from evenstep.data.source import Row
from evenstep.fast.first_token import only_at, probe_spared_linears
from evenstep.tasks.base import Batch, Conditions, Data
from evenstep.tasks.classifying import Classifier
from evenstep.tasks.pretrained import without_adapters
from evenstep.tasks.text import TextTask


class TextClassification(Classifier, TextTask):
    auto_class = "AutoModelForSequenceClassification"
    lora_task_type = "SEQ_CLS"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    sample = "sample:reviews.csv"
    layouts = CLASSIFICATION
    spared_linears: Sequence[str] = ()

    def head_settings(self) -> dict[str, Any]:
        # A decoder classifies by its last token, which it finds by the padding id.
        return super().head_settings() | {"pad_token_id": self.tokenizer.pad_token_id}

    def encode(self, row: Row) -> Example:
        return self.encode_many([row])[0]

    def encode_many(self, rows: list[Row]) -> list[Any]:
        texts = [(row["text"], row["text_pair"]) if row.get("text_pair") else row["text"] for row in rows]
        tokens = self.tokenizer(
            texts, truncation=True, max_length=self.max_length, return_attention_mask=False
        )
        examples = []
        for index, row in enumerate(rows):
            data = {name: values[index] for name, values in tokens.items()}
            length = len(data["input_ids"])
            truncated = length == self.max_length and self.full_length(texts[index]) > length
            data["label"] = self.encode_label(row)
            examples.append(Example(data, length, targets=int("label" in row), truncated=truncated))
        return examples

    def full_length(self, text: str | tuple[str, str]) -> int:
        return len(self.tokenizer([text], verbose=False)["input_ids"][0])

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        super().speed_up(model, conditions)
        if not conditions.recomputes:  # that happens outside `forward`, so the layer would run in full
            self.spared_linears = probe_spared_linears(without_adapters(model))

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        labels = torch.tensor([example["label"] for example in examples])
        return self.collate_tokens(examples, length) | {"labels": labels}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.spared_linears:
            return self.logits(model, batch)
        with only_at(self.first_tokens(batch), model, self.spared_linears):
            return self.logits(model, batch)

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.readable(data['label'])}]]"
