"""One text or a pair -> a class, several classes, or numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.fast.first_token import only_at, probe_first_token
from evenstep.fast.probing import Unfit, trying
from evenstep.readers import Column, Row
from evenstep.tasks.base import Batch, Conditions, Data, Example, Prediction
from evenstep.tasks.shared.classifying import LABEL, REGRESSION, SINGLE, Classes, fit_classes
from evenstep.tasks.shared.lora import without_adapters
from evenstep.tasks.shared.text import TEXT_NAMES, TextTask, text_column

PAIRS = [
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("question", "passage"), ("text1", "text2"), ("text_1", "text_2"), ("text_a", "text_b")),
    ("#1 String", "#2 String"),
]


class TextClassification(TextTask):
    layouts = (
        # The pairs have no flags, so that --text_column alone means one text.
        *((Column("text", (first,)), Column("text_pair", (second,)), LABEL) for first, second in PAIRS),
        (text_column(*TEXT_NAMES), Column("text_pair", flag="text_pair_column", optional=True), LABEL),
    )
    sample = "sample:reviews.csv"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)
    lora_task_type = "SEQ_CLS"
    pipeline_tag = "text-classification"
    longest_row = None  # only a row's start is tokenized

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.state, self.config, self.model_config)

    metrics: Any = property(lambda self: self.classes.metrics)
    class_names: Any = property(lambda self: self.classes.names)
    report_kind: Any = property(lambda self: self.classes.report_kind)

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        return fit_classes(rows, self.config, self.model_config)

    def encode(self, row: Row) -> Example:
        return self.encode_many([row])[0]

    def encode_many(self, rows: list[Row]) -> list[Any]:
        pairs = [(self.clipped(row["text"]), self.clipped(row.get("text_pair") or "")) for row in rows]
        texts = [(first, second) if second else first for first, second in pairs]
        limit = self.max_length
        tokens = self.tokenize_texts(texts, limit)
        examples = []
        for index, row in enumerate(rows):
            kept = self.without_repeats(ids := tokens["input_ids"][index])
            data = {name: values[index][kept] for name, values in tokens.items()}
            length, truncated = len(data["input_ids"]), len(ids) == limit < self.full_length(texts[index])
            data["label"] = self.classes.encode(row)
            examples.append(Example(data, length, targets=int("label" in row), truncated=truncated))
        return examples

    def full_length(self, text: str | tuple[str, str]) -> int:
        return len(self.tokenizer([text], verbose=False)["input_ids"][0])

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        labels = torch.tensor([example["label"] for example in examples])
        return self.collate_tokens(examples, length) | {"labels": labels}

    def head_settings(self) -> dict[str, Any]:
        # A decoder classifies by its last token, which it finds by the padding id.
        return self.classes.head_settings() | {"pad_token_id": self.tokenizer.pad_token_id}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """One loss for each example. With several labels or numbers, it is their mean."""
        logits, labels = logits.float(), batch["labels"]
        if self.classes.problem == SINGLE:
            return functional.cross_entropy(logits, labels, reduction="none")
        if self.classes.problem == REGRESSION:
            return self.classes.in_deviations(logits - labels).square().mean(dim=1)
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.classes.predict(logits)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        return self.classes.decode(row, predicted[0])

    def metric_value(self, value: Any) -> Any:
        return self.classes.metric_value(value)

    def classes_of(self, row: Row) -> list[Any]:
        return self.classes.of_row(row)

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.classes.readable(data['label'])}]]"

    # A fast path: most classifiers read only the first token, so their last layer can skip the others.

    first_token_linears: Sequence[str] = ()

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        super().speed_up(model, conditions)
        with trying("first tokens only", self.fast_paths, model):
            if conditions.recomputes:
                raise Unfit("gradient checkpointing would run the last layer again in full")
            self.first_token_linears = probe_first_token(without_adapters(model))

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.first_token_linears:
            return super().logits(model, batch)
        with only_at(self.first_tokens(batch), model, self.first_token_linears):
            return super().logits(model, batch)
