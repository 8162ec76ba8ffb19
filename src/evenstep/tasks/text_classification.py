"""One text or a pair -> a class, several classes, or numbers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.classifying import LABEL, REGRESSION, SINGLE, Classifier
from evenstep.bases.text import TEXT_NAMES, TextTask, text_column
from evenstep.lib.readers import Column, Row
from evenstep.task import Batch, Data, Example

PAIRS = [
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("question", "passage"), ("text1", "text2"), ("text_1", "text_2"), ("text_a", "text_b")),
    ("#1 String", "#2 String"),
]


class TextClassification(Classifier, TextTask):
    layouts = (
        # The pairs have no flags, so that --text_column alone means one text.
        *((Column("text", (first,)), Column("text_pair", (second,)), LABEL) for first, second in PAIRS),
        (text_column(*TEXT_NAMES), Column("text_pair", flag="text_pair_column", optional=True), LABEL),
    )
    sample = "sample:reviews.csv"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)
    pipeline_tag = "text-classification"
    longest_row = None  # only a row's start is tokenized
    may_skip_tokens = True  # the last layer computes only first tokens, if the head reads no other

    def encode(self, row: Row) -> Example:
        text = self.text_of(row)
        tokens = self.tokens_of(text, self.max_length)
        kept = self.without_repeats(ids := tokens["input_ids"])
        data = {name: values[kept] for name, values in tokens.items()} | {"label": self.classes.encode(row)}
        truncated = len(ids) == self.max_length < len(self.tokens_of(text)["input_ids"])
        return Example(data, len(ids[kept]), targets=int("label" in row), truncated=truncated)

    def text_of(self, row: Row) -> str | tuple[str, str]:
        first, second = self.clipped(row["text"]), self.clipped(row.get("text_pair") or "")
        return (first, second) if second else first

    def look_ahead(self, rows: list[Row]) -> None:
        """Only for speed: `encode` works without it."""
        self.tokenize_ahead([self.text_of(row) for row in rows if "text" in row], self.max_length)

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        labels = torch.tensor([example["label"] for example in examples])
        return self.collate_tokens(examples, length) | {"labels": labels}

    def head_settings(self) -> dict[str, Any]:
        # A decoder classifies by its last token, which it finds by the padding id.
        return super().head_settings() | {"pad_token_id": self.tokenizer.pad_token_id}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """One loss for each example. With several labels or numbers, it is their mean."""
        logits, labels = logits.float(), batch["labels"]
        if self.classes.problem == SINGLE:
            smoothing = self.config.label_smoothing_factor
            return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        if self.classes.problem == REGRESSION:
            return self.classes.in_deviations(logits - labels).square().mean(dim=1)
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=1)

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.classes.readable(data['label'])}]]"
