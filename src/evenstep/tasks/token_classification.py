"""A tag for each word, read off the word's first piece: named entities, parts of speech."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.classifying import SINGLE, label_map, label_settings, trained_labels
from evenstep.bases.labels import LabelMap, choose_labels
from evenstep.bases.text import TextTask
from evenstep.lib.metrics.units import has_scheme
from evenstep.lib.readers import Column, Row
from evenstep.lib.tensors import IGNORED, pad
from evenstep.task import Batch, Data, Example, Prediction

TAG_NAMES = ("ner_tags", "tags", "labels", "label", "ner", "spans", "entities")
WORDS = Column("text", ("tokens", "words", "text"), "words", "text_column")
TAGS = Column("label", TAG_NAMES, "tags", "label_column", is_label=True)


class TokenClassification(TextTask):
    layouts = ((WORDS, TAGS),)
    sample = "sample:entities.conll"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = "AutoModelForTokenClassification"
    architectures = ("ForTokenClassification",)
    pipeline_tag = "token-classification"
    metrics = ("seqeval",)
    tokenizer_settings = {"add_prefix_space": True}  # so the first word is tokenized like the others

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        seen = {tag for row in rows for tag in as_iob2(row["label"])}
        of_model = trained_labels(self.model_config, SINGLE)
        return {"labels": choose_labels(seen, self.config, of_model, self.is_target)}

    def is_target(self, tag: Any) -> bool:
        return str(tag) not in ("", str(IGNORED), *(self.config.ignore_labels or ()))

    @cached_property
    def labels(self) -> LabelMap:
        labels = label_map(self.state, self.config, self.model_config)
        if not has_scheme(labels.names):
            self.decided["Scores"] = "of words only; for entities, name the tags: --labels O B-LOC I-LOC ..."
        return labels

    def head_settings(self) -> dict[str, Any]:
        return label_settings(self.labels)

    def tag_numbers(self, row: Row) -> list[int]:
        # A model trained on IOB1 may have no B- tag for a type.
        pairs = zip(as_iob2(row["label"]), row["label"])
        tags = [own if self.labels.find(tag) is None else tag for tag, own in pairs]
        return [self.labels.number(tag, row) if self.is_target(tag) else IGNORED for tag in tags]

    def pieces_of(self, words: list[str]) -> list[list[int]]:
        """The tokens that open the sentence, those of each word, and those that close it.

        It is tokenized as a running text, as when the model is used, so a word keeps the space before it.
        A word may have no token of its own, as when the t of don't is merged into the token before.
        """
        sentence, ends = getattr(words, "sentence", " ".join(words)), [0]
        for word in words:
            ends.append(sentence.index(word, ends[-1]) + len(word))
        tokens = self.tokenizer(sentence, return_offsets_mapping=True, verbose=False)
        groups: list[list[int]] = [[] for _ in range(len(words) + 2)]
        covered: set[int] = set()
        for token, part, span in zip(tokens["input_ids"], tokens.sequence_ids(), tokens["offset_mapping"]):
            if part is None:
                groups[-1 if covered else 0].append(token)
                continue
            first, last = (min(bisect_right(ends, at), len(words)) for at in (span[0], span[1] - 1))
            groups[first].append(token)
            covered.update([first], range(first, last + 1))
        for number in set(range(1, len(words) + 1)) - covered:
            groups[number] = [self.tokenizer.unk_token_id or 0]  # an invisible word is still a word
        return groups

    def encode(self, row: Row) -> list[Example]:
        """A long sentence becomes several examples, split between words."""
        opening, *words, closing = self.pieces_of(row["text"])
        room = self.max_length - len(opening) - len(closing)
        tags = self.tag_numbers(row) if "label" in row else [IGNORED] * len(words)

        windows: list[tuple[list[int], list[int], list[int]]] = []
        for pieces, tag in ((pieces[:room], tag) for pieces, tag in zip(words, tags) if pieces):
            if not windows or len(windows[-1][0]) + len(pieces) > room:
                windows.append(([], [IGNORED] * len(opening), [0] * len(opening)))
            ids, labels, begins_word = windows[-1]
            ids += pieces
            labels += [tag] + [IGNORED] * (len(pieces) - 1)
            begins_word += [1] + [0] * (len(pieces) - 1)
        return [
            Example(
                {"input_ids": opening + ids + closing, "labels": labels, "begins_word": begins_word},
                length=len(opening) + len(ids) + len(closing),
                targets=sum(label != IGNORED for label in labels),
            )
            for ids, labels, begins_word in windows
        ]

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = self.collate_tokens(examples, length)
        width = batch["inputs"]["input_ids"].shape[1]
        return batch | {
            "labels": pad([example["labels"] for example in examples], IGNORED, width),
            "begins_word": pad([example["begins_word"] for example in examples], 0, width),
        }

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Summed over each example's targets. A position whose label is IGNORED adds 0."""
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        smoothing = self.config.label_smoothing_factor
        losses = functional.cross_entropy(
            logits, labels.flatten(), reduction="none", label_smoothing=smoothing
        )
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return logits.argmax(dim=2).masked_fill(batch["begins_word"] == 0, IGNORED)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        tags = [self.labels.names[tag] for window in predicted for tag in window if tag != IGNORED]
        if len(tags) < len(row["text"]):  # a word without a token continues the tag before it
            for place, pieces in enumerate(self.pieces_of(row["text"])[1:-1]):
                tags[place:place] = [] if pieces else [re.sub("^B-", "I-", tags[place - 1])]
        return {"prediction": tags} | ({"label": self.tag_names(row)} if "label" in row else {})

    def tag_names(self, row: Row) -> list[str | None]:
        return [None if number == IGNORED else self.labels.names[number] for number in self.tag_numbers(row)]

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """Words that have no tag are not scored."""
        kept = [
            {key: list(compress(line[key], line["label"])) for key in ("prediction", "label")}
            for line in lines
            if "label" in line
        ]
        return super().measure(kept, loss)

    def classes_of(self, row: Row) -> list[Any]:
        return list(filter(None, self.tag_names(row))) if "label" in row else []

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
