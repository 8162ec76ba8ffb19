"""Give the two texts of a pair close vectors, with the other pairs of their group as negatives.

accelerate launch train.py --config recipes/sentence_embedding.yaml

Negatives from the micro-batch would change with the devices. So a group of pairs is one example, which is
never split, and --batch_size counts groups. A vector is the mean over a text's tokens, at unit length.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep import Column, Example, Row, option
from evenstep.tasks import TextTask

ANCHOR = Column("text", ("anchor", "query", "question", "sentence1", "source", "text"), flag="text_column")
MATCH = ("positive", "answer", "passage", "sentence2", "target", "label")


class SentenceEmbedding(TextTask):
    @dataclass
    class Options:
        group_size: int = option(16, "Pairs in a group; each has the others as negatives.", least=2)
        scale: float = option(20.0, "What cosines are multiplied by.", least=0)

    layouts = ((ANCHOR, Column("match", MATCH, flag="text_pair_column")),)
    sample = "sample:help_desk.tsv"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class = "AutoModel"

    def regroup(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Shuffled once, so that a sorted file doesn't make groups of one topic."""
        pairs, size = [(row["text"], row["match"]) for row in rows], self.options.group_size
        order = np.random.RandomState(0).permutation(len(pairs))
        return ({"pairs": [pairs[i] for i in order[at : at + size]]} for at in range(0, len(pairs), size))

    def encode(self, row: Row) -> Example:
        pairs, size = row["pairs"], self.options.group_size
        filled = pairs + pairs[:1] * (size - len(pairs))  # the last group, with copies that count for nothing
        texts = [text for pair in filled for text in pair]
        ids = self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"]
        # A pair that shares a text with another is no negative for it.
        rivals = [[i == j or not {*a} & {*b} for j, b in enumerate(filled)] for i, a in enumerate(filled)]
        real = np.arange(size) < len(pairs)
        longest = max(map(len, ids))
        truncated = (
            longest == self.max_length
            and max(map(len, self.tokenizer(texts, verbose=False)["input_ids"])) > longest
        )
        return Example(
            {"ids": ids, "rivals": real & rivals, "real": real}, len(ids) * longest, len(pairs), truncated
        )

    def collate(self, examples: list[dict], length: int | None) -> dict[str, Any]:
        texts = [{"input_ids": ids} for example in examples for ids in example["ids"]]
        masks = {key: torch.tensor(np.stack([e[key] for e in examples])) for key in ("rivals", "real")}
        return self.collate_tokens(texts, length and length // (2 * self.options.group_size)) | masks

    def forward(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        """For each group, every anchor's score for every match."""
        hidden, mask = self.run(model, batch).last_hidden_state.float(), batch["inputs"]["attention_mask"]
        vectors = nn.functional.normalize((hidden * mask[..., None]).sum(dim=1), dim=1)
        anchors, matches = vectors.unflatten(0, (-1, self.options.group_size, 2)).unbind(dim=2)
        return (self.options.scale * anchors @ matches.mT).float().masked_fill(~batch["rivals"], -1e9)

    def loss(self, scores: Tensor, batch: dict[str, Any]) -> Tensor:
        return -(scores.log_softmax(dim=2).diagonal(dim1=1, dim2=2) * batch["real"]).sum(dim=1)

    def predict(self, model: nn.Module, scores: Tensor, batch: dict[str, Any]) -> Tensor:
        return scores.argmax(dim=2)

    def decode(self, row: Row, predicted: list[Any]) -> dict[str, Any]:
        """For each anchor, the pair whose match is nearest to it."""
        return {"prediction": predicted[0][: len(row["pairs"])]}

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        right = [own == found for line in lines for own, found in enumerate(line["prediction"])]
        return {"accuracy": sum(right) / len(right)}

    def show(self, data: dict) -> str:
        anchor, match = self.tokenizer.batch_decode(data["ids"][:2])
        return f"{data['real'].sum()} pairs, the first: {anchor} -> [[{match}]]"

    def save(self, model: Any, folder: Path) -> None:
        """With the files that tell sentence-transformers how to pool."""
        super().save(model, folder)
        parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        pooling = {"word_embedding_dimension": model.config.hidden_size, "pooling_mode_mean_tokens": True}
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(parts.items())
        ]
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": self.max_length}))

    def loading_code(self) -> list[str]:
        return [
            "from sentence_transformers import SentenceTransformer",
            "model = SentenceTransformer(folder)",
        ]
