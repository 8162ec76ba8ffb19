"""A tag for each word, read off the word's first piece: named entities, parts of speech."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from evenstep.readers import Column, Row
from evenstep.tasks.base import IGNORED, Batch, Data, Example, Prediction, pad
from evenstep.tasks.shared.classifying import SINGLE, label_names, label_settings, trained_labels
from evenstep.tasks.shared.labels import LabelMap, choose_labels
from evenstep.tasks.shared.text import TextTask

WORDS = Column("text", ("tokens", "words", "text"), "words", "text_column")
TAGS = Column("label", ("ner_tags", "tags", "labels", "label", "ner"), "tags", "label_column", is_label=True)


class TokenClassification(TextTask):
    layouts = ((WORDS, TAGS),)
    sample = "sample:entities.conll"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = "AutoModelForTokenClassification"
    architectures = ("ForTokenClassification",)
    lora_task_type = "TOKEN_CLS"
    pipeline_tag = "token-classification"
    metrics = ("seqeval",)
    tokenizer_settings = {"add_prefix_space": True}  # or a byte-level tokenizer would glue words together

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        seen = {tag for row in rows for tag in as_iob2(row["label"])}
        return {"labels": choose_labels(seen, self.config.labels, trained_labels(self.model_config, SINGLE))}

    @cached_property
    def labels(self) -> LabelMap:
        return LabelMap(self.state.get("labels") or label_names(self.model_config))

    def head_settings(self) -> dict[str, Any]:
        return label_settings(self.labels)

    def tag_numbers(self, row: Row) -> list[int]:
        # A model trained on IOB1 may have no B- tag for a type.
        tags = zip(as_iob2(row["label"]), row["label"])
        return [self.labels.number(own if self.labels.find(tag) is None else tag, row) for tag, own in tags]

    def encode(self, row: Row) -> list[Example]:
        """A long sentence becomes several examples, cut between words."""
        tokens = self.tokenizer(row["text"], is_split_into_words=True, verbose=False)
        words: list[list[int]] = [[] for _ in row["text"]]
        opening: list[int] = []
        closing: list[int] = []
        for token, word in zip(tokens["input_ids"], tokens.word_ids()):
            (words[word] if word is not None else closing if any(words) else opening).append(token)
        room = self.max_length - len(opening) - len(closing)
        tags = self.tag_numbers(row) if "label" in row else [0] * len(words)

        windows: list[tuple[list[int], list[int]]] = []
        for pieces, tag in zip(words, tags):
            pieces = pieces[:room] or [self.tokenizer.unk_token_id or 0]  # an invisible word is still a word
            if not windows or len(windows[-1][0]) + len(pieces) > room:
                windows.append(([], []))
            windows[-1][0].extend(pieces)
            windows[-1][1].extend([tag] + [IGNORED] * (len(pieces) - 1))
        return [
            Example(
                {"input_ids": opening + ids + closing, "labels": [IGNORED] * len(opening) + labels},
                length=len(opening) + len(ids) + len(closing),
                targets=sum(label != IGNORED for label in labels) if "label" in row else 0,
            )
            for ids, labels in windows
        ]

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = self.collate_tokens(examples, length)
        width = batch["inputs"]["input_ids"].shape[1]
        return batch | {"labels": pad([example["labels"] for example in examples], IGNORED, width)}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Summed over each example's targets. A position whose label is IGNORED adds 0."""
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return logits.argmax(dim=2).masked_fill(batch["labels"] == IGNORED, IGNORED)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        tags = [self.labels.names[tag] for window in predicted for tag in window if tag != IGNORED]
        return {"prediction": tags} | ({"label": self.classes_of(row)} if "label" in row else {})

    def classes_of(self, row: Row) -> list[Any]:
        return [self.labels.names[number] for number in self.tag_numbers(row)]

    def describe(self, row: Row) -> str:
        return " ".join(row["text"])

    def show(self, data: Data) -> str:
        pieces = self.tokenizer.convert_ids_to_tokens(data["input_ids"])
        tags = ["" if tag == IGNORED else f"[[{self.labels.names[tag]}]]" for tag in data["labels"]]
        return " ".join(piece + tag for piece, tag in zip(pieces, tags + [""] * len(pieces)))


def as_iob2(tags: list[Any]) -> list[Any]:
    """IOB1 begins an entity with I- unless it touches one of its type; IOB2 always begins with B-."""
    return [
        f"B-{tag[2:]}" if str(tag).startswith("I-") and str(before)[1:] != tag[1:] else tag
        for before, tag in zip(["O", *tags], tags)
    ]
