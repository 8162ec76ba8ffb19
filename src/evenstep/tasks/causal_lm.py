"""Language modelling on documents, or on blocks of the joined corpus."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.documents import blocks_of, document_tokens, tokenize_documents_ahead
from evenstep.bases.next_token import next_token_labels, perplexity, summed_cross_entropy, targets_of
from evenstep.bases.text import TEXT_NAMES, TextTask, text_column
from evenstep.config import option
from evenstep.lib.readers import Row
from evenstep.lib.tensors import IGNORED
from evenstep.task import Batch, Data, Example, Prediction


class CausalLM(TextTask):
    @dataclass
    class Options:
        block_size: int | None = option(
            None, "Join the corpus, and split it into blocks of this many tokens.", least=2, with_model=False
        )
        keep_linebreaks: bool | None = option(
            None, "With --block_size, a text file is one document; if false, each line is.", with_model=False
        )

    layouts = ((text_column(*TEXT_NAMES),),)
    sample = "sample:notes.txt"
    default_model = "distilbert/distilgpt2"
    auto_class = "AutoModelForCausalLM"
    architectures = ("ForCausalLM", "LMHeadModel")
    lora_task_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    report_kind = "perplexity"
    causal = True
    may_chunk_logits = True  # saves time and memory, as long as `loss` is the plain cross-entropy
    longest_row = None  # a long one is tokenized in parts

    @property
    def keeps_lines(self) -> bool:  # type: ignore[override]
        return bool(self.options.block_size) and self.options.keep_linebreaks is not False

    def length_flag(self) -> tuple[str, int | None]:
        return ("--block_size", self.options.block_size) if self.options.block_size else super().length_flag()

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        return blocks_of(self, rows, self.max_length) if self.options.block_size else rows

    def encode(self, row: Row) -> list[Example]:
        """A long document gives several windows. They overlap by a token, so no target is lost or doubled."""
        ids = row["input_ids"] if self.options.block_size else document_tokens(self, row["text"])
        starts = range(0, max(len(ids) - 1, 1), self.max_length - 1)
        windows = [ids[start : start + self.max_length] for start in starts]
        return [Example({"input_ids": window}, len(window), targets=len(window) - 1) for window in windows]

    def look_ahead(self, rows: list[Row]) -> None:
        """Only for speed: `encode` works without it."""
        tokenize_documents_ahead(self, rows)

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = self.collate_tokens(examples, length)
        return batch | {"labels": next_token_labels(batch, examples, length)}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The labels are already shifted by one. Any other loss works too, and then gets whole logits."""
        return summed_cross_entropy(logits, batch["labels"])

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        """Each window's summed loss and its number of targets."""
        return torch.stack([self.loss(logits, batch), (batch["labels"] != IGNORED).sum(dim=1).float()], dim=1)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        """A document's prediction is its perplexity."""
        loss, targets = (sum(column) for column in zip(*predicted))
        return {"prediction": perplexity(loss / targets) if targets else None}

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        return {"perplexity": perplexity(loss)} | super().measure(lines, loss)

    def show(self, data: Data) -> str:
        return self.mark_targets(data["input_ids"], targets_of(data))

    def describe(self, row: Row) -> str:
        return row["text"] if "text" in row else self.tokenizer.decode(row["input_ids"])
