"""Language modelling on documents, or on blocks of the joined corpus. eval.py can also continue them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.bases.documents import blocks_of, document_tokens, tokenize_documents_ahead
from evenstep.bases.generating import GeneratingTask
from evenstep.bases.next_token import next_token_labels, perplexity, summed_cross_entropy, targets_of
from evenstep.bases.text import TEXT_NAMES, text_column
from evenstep.config import option
from evenstep.lib.readers import Row
from evenstep.lib.tensors import IGNORED
from evenstep.task import Batch, Data, Example, Prediction


class CausalLM(GeneratingTask):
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
    pipeline_tag = "text-generation"
    report_kind: Any = property(lambda self: "text" if self.generates else "perplexity")
    may_chunk_logits = True  # saves time and memory, as long as `loss` is the plain cross-entropy
    continues_text = True
    longest_row = None  # a long one is tokenized in parts

    @property
    def generates(self) -> bool:  # type: ignore[override]
        """Only for eval.py --max_new_tokens N, which takes each row as a prompt."""
        return super().generates and not self.config.trains and "max_new_tokens" in self.config.given

    @cached_property
    def block_size(self) -> int | None:
        """A file of prompts isn't joined, even for a run that was trained on blocks."""
        given = self.config.given
        are_prompts = self.generates and "eval_data" in given and "block_size" not in given
        return None if are_prompts else self.options.block_size

    @property
    def keeps_lines(self) -> bool:  # type: ignore[override]
        return bool(self.block_size) and self.options.keep_linebreaks is not False

    def length_flag(self) -> tuple[str, int | None]:
        return ("--block_size", self.block_size) if self.block_size else super().length_flag()

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        return blocks_of(self, rows, self.max_length) if self.block_size else rows

    def encode(self, row: Row) -> list[Example]:
        """A long document gives several windows. They overlap by a token, so no target is lost or doubled."""
        ids = row["input_ids"] if self.block_size else document_tokens(self, row["text"])
        starts = range(0, max(len(ids) - 1, 1), self.max_length - 1)
        windows = [ids[start : start + self.max_length] for start in starts]
        examples = [Example({"input_ids": one}, len(one), targets=len(one) - 1) for one in windows]
        if self.generates:  # a row is continued once, with its first example, and without its end token
            prompt = ids[:-1] if len(ids) > 1 and ids[-1] == self.end_token() else ids
            for example in examples:
                example.data["prompt"] = prompt[-self.prompt_length if example is examples[0] else -1 :]
        return examples

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.block_size} {self.generates and self.prompt_length}"

    def look_ahead(self, rows: list[Row]) -> None:
        """Only for speed: `encode` works without it."""
        tokenize_documents_ahead(self, rows)

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = self.collate_tokens(examples, length)
        prompts = {"prompts": self.collate_prompts(examples, length)} if self.generates else {}
        return batch | {"labels": next_token_labels(batch, examples, length)} | prompts

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The labels are already shifted by one. Any other loss works too, and then gets whole logits."""
        return summed_cross_entropy(logits, batch["labels"], self.config.label_smoothing_factor)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        """The continuation, or else each window's summed cross-entropy and its number of targets."""
        if self.generates:
            return self.generate(model, batch["prompts"])
        targets = (batch["labels"] != IGNORED).sum(dim=1).float()
        return torch.stack([self.loss_for_perplexity(model, logits, batch), targets], dim=1)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        """A document's prediction is its continuation, or else its perplexity."""
        if self.generates:
            return super().decode(row, predicted)
        loss, targets = (sum(column) for column in zip(*predicted))
        return {"prediction": perplexity(loss / targets) if targets else None}

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """`loss` is the cross-entropy alone, whatever `loss` above returns."""
        return {"perplexity": perplexity(loss)} | super().measure(lines, loss)

    def show(self, data: Data) -> str:
        return self.mark_targets(data["input_ids"], targets_of(data))

    def describe(self, row: Row) -> str:
        return row["text"] if "text" in row else self.tokenizer.decode(row["input_ids"])
