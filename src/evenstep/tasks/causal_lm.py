"""Language modelling on documents, or on blocks of the joined corpus."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.long_text import PART, tokens_in_parts
from evenstep.bases.next_token import next_token_labels, perplexity, summed_cross_entropy, targets_of
from evenstep.bases.text import TEXT_NAMES, TextTask, text_column
from evenstep.config import option
from evenstep.lib.readers import Line, Row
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

    def tokenize(self, rows: list[Row]) -> list[list[int]]:
        documents = self.tokenize_texts([row["text"][:PART] for row in rows])["input_ids"]
        for index in (index for index, row in enumerate(rows) if len(row["text"]) > PART):
            documents[index] = list(
                chain(self.opening(), *tokens_in_parts(self.tokenizer, [rows[index]["text"]]))
            )
        return [self.ended(ids[self.without_repeats(ids)], row) for ids, row in zip(documents, rows)]

    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        marked, plain = (
            self.tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False)
        )
        return marked[: marked.index(plain[0])]

    def corpus(self, rows: Iterable[Row]) -> Iterator[list[int]]:
        """The tokens of all documents, a part at a time. The lines of a text file are one document."""
        for file, group in groupby(rows, lambda row: isinstance(row["text"], Line) and row["_file"]):
            while not file and (chunk := list(islice(group, 1000))):
                yield from self.tokenize(chunk)
            if file:
                yield from self.tokenize_lines(group)

    def tokenize_lines(self, rows: Iterator[Row]) -> Iterator[list[int]]:
        """Special tokens go only at the file's start and end, which a block of a stream may not include."""
        first = last = next(rows)
        if first["_line"] == 1:
            yield self.opening()
        yield from tokens_in_parts(self.tokenizer, ((last := row)["text"] for row in chain([first], rows)))
        if not last["text"]:
            yield [self.end_token()]

    def ended(self, ids: list[int], row: Row) -> list[int]:
        end = self.end_token()
        has_end = ids[-1:] == [end] or row["text"].rstrip().endswith(self.tokenizer.eos_token)
        return ids if has_end else [*ids, end]

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        return self.blocks(rows, self.max_length) if self.options.block_size else rows

    def blocks(self, rows: Iterable[Row], size: int) -> Iterator[Row]:
        """The last block is shorter, and is kept if it has a target."""
        tokens: list[int] = []
        for part in self.corpus(rows):
            tokens += part
            whole = len(tokens) - len(tokens) % size
            yield from ({"input_ids": tokens[start : start + size]} for start in range(0, whole, size))
            tokens = tokens[whole:]
        if len(tokens) > 1:
            yield {"input_ids": tokens}

    def encode(self, row: Row) -> list[Example]:
        return self.encode_many([row])[0]

    def encode_many(self, rows: list[Row]) -> list[Any]:
        documents = [row["input_ids"] for row in rows] if self.options.block_size else self.tokenize(rows)
        return [self.windows(document) for document in documents]

    def windows(self, ids: list[int]) -> list[Example]:
        """Split a long document. Windows overlap by one token, so no target is lost or doubled."""
        starts = range(0, max(len(ids) - 1, 1), self.max_length - 1)
        parts = [ids[start : start + self.max_length] for start in starts]
        return [Example({"input_ids": part}, len(part), targets=len(part) - 1) for part in parts]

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
