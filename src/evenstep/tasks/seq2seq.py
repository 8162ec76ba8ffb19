"""A source text -> a target text, with an encoder-decoder: translation and summaries."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from evenstep.config import option
from evenstep.readers import Row
from evenstep.tasks.base import IGNORED, Batch, Data, Example, pad
from evenstep.tasks.shared.generating import GeneratingTask
from evenstep.tasks.shared.text import target_column, text_column


class Seq2Seq(GeneratingTask):
    @dataclass
    class Options:
        prefix: str = option("", "Text put before every source.", with_model=True)

    layouts = (
        (text_column("source", "src", "source_text"), target_column("target", "tgt", "trg", "target_text")),
        (
            text_column("input", "inputs", "input_text"),
            target_column("output", "target", "targets", "output_text", "target_text"),
        ),
        (
            text_column("text", "article", "document", "dialogue"),
            target_column("label", "summary", "highlights", "abstract", "target"),
        ),
        (text_column("prompt", "question"), target_column("completion", "response", "answer")),
    )
    sample = "sample:translations.tsv"
    default_model = "google-t5/t5-small"
    auto_class = "AutoModelForSeq2SeqLM"
    architectures = ("EncoderDecoder",)
    lora_task_type = "SEQ_2_SEQ_LM"
    metrics = ("bleu", "chrf", "rouge")
    may_pack = False

    def encode(self, row: Row) -> Example:
        source, source_cut = self.tokenize(text=self.options.prefix + row["text"])
        target, target_cut = self.tokenize(text_target=row.get("label", ""))
        return Example(
            {"input_ids": source, "labels": target},
            length=max(len(source), len(target)),
            targets=len(target) if "label" in row else 0,
            truncated=source_cut or target_cut,
        )

    def tokenize(self, **text: str) -> tuple[list[int], bool]:
        ids = self.tokenizer(**text, verbose=False)["input_ids"]
        if len(ids) <= self.max_length:
            return ids, False
        return self.tokenizer(**text, truncation=True, max_length=self.max_length)["input_ids"], True

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        labels = pad([example["labels"] for example in examples], IGNORED, length)
        return self.collate_tokens(examples, length) | {"labels": labels}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        # Where it can, the model only shifts the labels: given them, it would compute its own loss too.
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            decoder = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}
        else:
            decoder = {"labels": batch["labels"]}
        return model(**batch["inputs"], **decoder, use_cache=False).logits

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Summed over each example's targets. A position whose label is IGNORED adds 0."""
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return self.generate(model, batch["inputs"])

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.tokenizer.decode(data['labels'])}]]"
