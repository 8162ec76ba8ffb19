"""A source text -> a target text, with an encoder-decoder: translation and summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.generating import GeneratingTask
from evenstep.bases.text import target_column, text_column
from evenstep.config import option
from evenstep.lib.errors import UserError, listing
from evenstep.lib.metrics.units import bleu_tokenizer
from evenstep.lib.readers import Row
from evenstep.lib.tensors import IGNORED, pad
from evenstep.task import Batch, Data, Example

UNWRITABLE = "have a target with characters that the tokenizer lacks, so add them to it or change --model"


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
    metrics = ("bleu", "chrf", "rouge")
    may_pack = False
    longest_row = None  # only a row's start is tokenized

    @cached_property
    def tokenizer(self) -> Any:
        """A multilingual tokenizer must be told both languages. Otherwise it marks each text as English."""
        tokenizer, source, target = super().tokenizer, self.config.source_lang, self.config.target_lang
        if not hasattr(tokenizer, "src_lang"):
            if source or target:
                self.decided["Language"] = "the model has no language codes; T5 is told by --prefix"
            return tokenizer
        if tokenizer.tgt_lang:  # it was saved for one pair
            source, target = source or tokenizer.src_lang, target or tokenizer.tgt_lang
        codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab())
        for flag, code in (("--source_lang", source), ("--target_lang", target)):
            if code not in codes:
                alike = [one for one in codes if one[:2] == (code or "en")[:2].lower()]
                raise UserError(
                    f"{self.source} is multilingual, and needs --source_lang and --target_lang. Give {flag} "
                    f"one of its codes, such as {listing(alike or codes[-5:], 5)}."
                )
        tokenizer.src_lang, tokenizer.tgt_lang = source, target
        tokenizer.init_kwargs |= {"src_lang": source, "tgt_lang": target}
        self.decided["Language"] = f"from {source} to {target}"
        return tokenizer

    def fixed_settings(self) -> dict[str, Any]:
        """Decoding begins with the target language's code. mBART puts that after a text, NLLB before it."""
        if not hasattr(self.tokenizer, "src_lang"):
            return super().fixed_settings()
        first, last = self.tokenizer(text_target="")["input_ids"]
        if first == self.end_token():
            return super().fixed_settings() | {"decoder_start_token_id": last}
        return super().fixed_settings() | {"forced_bos_token_id": first}

    def cache_key(self) -> str:
        languages = [getattr(self.tokenizer, side, None) for side in ("src_lang", "tgt_lang")]
        return f"{super().cache_key()} {languages}"

    def encode(self, row: Row) -> Example:
        source, source_truncated = self.tokenize(text=self.clipped(self.options.prefix + row["text"]))
        target, target_truncated = self.tokenize(text_target=self.clipped(row.get("label", "")))
        loses_breaks = "\n" in row.get("label", "").strip() and not self.writes_line_breaks
        has_unknown = loses_breaks or self.tokenizer.unk_token_id in target
        return Example(
            {"input_ids": source, "labels": target},
            length=max(len(source), len(target)),
            targets=len(target) if "label" in row else 0,
            truncated=source_truncated or target_truncated,
            warnings={UNWRITABLE: self.tokenizer.decode(target)[:100]} if has_unknown else None,
        )

    @cached_property
    def writes_line_breaks(self) -> bool:
        return "\n" in self.tokenizer.decode(self.tokenizer(text_target="a\nb")["input_ids"])

    def tokenize(self, **text: str) -> tuple[list[int], bool]:
        ids = self.tokenizer(**text, verbose=False)["input_ids"]
        if is_truncated := len(ids) > self.max_length:
            ids = self.tokenizer(**text, truncation=True, max_length=self.max_length)["input_ids"]
        return ids[self.without_repeats(ids)], is_truncated

    def review_split(self, rows: Sequence[Row], examples: Sequence[Data]) -> None:
        super().review_split(rows, examples)
        if self.generates and any("label" in row for row in rows):
            references = (row["label"] for row in rows if "label" in row)
            self.decided["BLEU"] = f"by sacrebleu's tokenizer {bleu_tokenizer(references)}"

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        labels = pad([example["labels"] for example in examples], IGNORED, length)
        return self.collate_tokens(examples, length) | {"labels": labels}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        # Pass the shifted labels where the model can make them. Given `labels`, it computes a loss too.
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            decoder = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}
        else:
            decoder = {"labels": batch["labels"]}
        return model(**batch["inputs"], **decoder, use_cache=False).logits

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Summed over each example's targets. A position whose label is IGNORED adds 0."""
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        smoothing = self.config.label_smoothing_factor
        losses = functional.cross_entropy(
            logits, labels.flatten(), reduction="none", label_smoothing=smoothing
        )
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return self.generate(model, batch["inputs"])

    def show(self, data: Data) -> str:
        return f"{self.tokenizer.decode(data['input_ids'])} -> [[{self.tokenizer.decode(data['labels'])}]]"

    def save(self, model: Any, folder: Path) -> None:
        model.config.prefix = self.options.prefix  # where transformers keeps it
        super().save(model, folder)

    def loading_code(self) -> list[str]:
        return [
            *super().loading_code(),
            "def predict(text):",
            '    inputs = tokenizer(model.config.prefix + text, truncation=True, return_tensors="pt")',
            "    return tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)",
        ]
