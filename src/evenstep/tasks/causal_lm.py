"""Language modelling on documents, or on blocks of the joined corpus."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.data.cache import CHUNK, chunks
from evenstep.data.examples import Example
from evenstep.data.layouts import DOCUMENTS
from evenstep.data.source import Row
from evenstep.tasks.base import Batch, Line
from evenstep.tasks.next_token import NextToken, perplexity
from evenstep.tasks.text import IGNORED


class CausalLM(NextToken):
    default_model = "distilbert/distilgpt2"
    sample = "sample:notes.txt"
    layouts = DOCUMENTS
    report_kind = "perplexity"

    def length_flag(self) -> tuple[str, int | None]:
        return ("--block_size", self.config.block_size) if self.config.block_size else super().length_flag()

    def tokenize(self, rows: list[Row]) -> list[list[int]]:
        documents = self.tokenizer([row["text"] for row in rows], return_attention_mask=False, verbose=False)
        return [[*ids, self.end_token()] for ids in documents["input_ids"]]

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        return self.blocks(rows, self.max_length) if self.config.block_size else rows

    def blocks(self, rows: Iterable[Row], size: int) -> Iterator[Row]:
        """The last block is shorter, and is kept if it has a target."""
        tokens: list[int] = []
        for chunk in chunks(rows, CHUNK):
            tokens += [token for document in self.tokenize(chunk) for token in document]
            whole = len(tokens) - len(tokens) % size
            yield from ({"input_ids": tokens[start : start + size]} for start in range(0, whole, size))
            tokens = tokens[whole:]
        if len(tokens) > 1:
            yield {"input_ids": tokens}

    def encode(self, row: Row) -> list[Example]:
        return self.encode_many([row])[0]

    def encode_many(self, rows: list[Row]) -> list[Any]:
        documents = [row["input_ids"] for row in rows] if self.config.block_size else self.tokenize(rows)
        return [self.windows(document) for document in documents]

    def windows(self, ids: list[int]) -> list[Example]:
        """They overlap by one token: a window's first token isn't its target, but was the last one's."""
        starts = range(0, max(len(ids) - 1, 1), self.max_length - 1)
        parts = [ids[start : start + self.max_length] for start in starts]
        return [Example({"input_ids": part}, len(part), targets=len(part) - 1) for part in parts]

    def predict(self, model: nn.Module, output: Tensor, batch: Batch) -> Tensor:
        return torch.stack([output.sum(dim=1), (batch["labels"] != IGNORED).sum(dim=1).float()], dim=1)

    def decode(self, row: Row, predicted: list[Any]) -> Line:
        """A document's prediction is its perplexity."""
        loss, targets = (sum(column) for column in zip(*predicted))
        return {"prediction": perplexity(loss / targets) if targets else None}

    def describe(self, row: Row) -> str:
        return row["text"] if "text" in row else self.tokenizer.decode(row["input_ids"])
