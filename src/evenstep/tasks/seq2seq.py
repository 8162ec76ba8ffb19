"""A source text -> a target text, with an encoder-decoder: translation and summaries."""

from typing import Any

from torch import Tensor, nn

from evenstep.data.examples import Example
from evenstep.data.layouts import TEXT_PAIRS
from evenstep.data.source import Row
from evenstep.fast.gelu import use_any_shape_gelu
from evenstep.tasks.base import Batch, Conditions, Data, pad
from evenstep.tasks.generating import Generating
from evenstep.tasks.text import IGNORED, position_losses


class Seq2Seq(Generating):
    auto_class = "AutoModelForSeq2SeqLM"
    lora_task_type = "SEQ_2_SEQ_LM"
    default_model = "google-t5/t5-small"
    sample = "sample:translations.tsv"
    layouts = TEXT_PAIRS
    metrics = ("bleu", "chrf", "rouge")

    def encode(self, row: Row) -> Example:
        source, source_cut = self.tokenize(text=self.config.prefix + row["text"])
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

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        if conditions.on_cpu:
            use_any_shape_gelu(model)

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

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return position_losses(output, batch["labels"]).sum(dim=1)

    def predict(self, model: nn.Module, output: Tensor, batch: Batch) -> Tensor:
        return self.generate(model, batch["inputs"])

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.tokenizer.decode(data['labels'])}]]"
