"""An encoder-decoder written in torch and trained from scratch, with its own tokenizer and decoding.

accelerate launch train.py --config recipes/translation_transformer.yaml
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn

from evenstep import Column, Example, Row, Task, option

PAD, START, END, UNKNOWN = range(4)


class Translator(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, max_length: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(max_length, width)
        nn.init.normal_(self.words.weight, std=width**-0.5)
        shape: dict[str, Any] = {"dim_feedforward": 2 * width, "batch_first": True, "norm_first": True}
        self.encoder = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, **shape) for _ in range(layers))
        self.decoder = nn.ModuleList(nn.TransformerDecoderLayer(width, 4, **shape) for _ in range(layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def embed(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)  # wherever the input is, never on "cuda"
        return self.words(ids) * math.sqrt(self.words.embedding_dim) + self.positions(places)

    def encode(self, source: Tensor) -> Tensor:
        hidden = self.embed(source)
        for layer in self.encoder:
            hidden = layer(hidden, src_key_padding_mask=source == PAD)
        return self.encoder_norm(hidden)

    def decode(self, so_far: Tensor, memory: Tensor, source: Tensor) -> Tensor:
        future = torch.ones(so_far.shape[1], so_far.shape[1], dtype=torch.bool, device=so_far.device).triu(1)
        hidden = self.embed(so_far)
        for layer in self.decoder:
            hidden = layer(hidden, memory, future, memory_key_padding_mask=source == PAD, tgt_is_causal=True)
        return self.decoder_norm(hidden) @ self.words.weight.T


class Translation(Task):
    @dataclass
    class Options:
        width: int = option(256, "The model's width, a multiple of 4.", least=4)
        layers: int = option(2, "Layers in the encoder, and in the decoder.", least=1)
        vocabulary: int = option(4000, "Word pieces, shared by both languages.", least=8)
        smoothing: float = option(0.1, "Label smoothing.", least=0, below=1)

    sample = "sample:sentence_pairs.tsv"
    layouts = [
        (
            Column("text", ("source",), flag="text_column"),
            Column("label", ("target",), flag="label_column", is_label=True),
        )
    ]
    padding = {"source": PAD, "target": PAD}
    max_length: int = 128
    metrics = ("bleu", "chrf")
    generates = True
    report_kind = "text"

    def fit(self, rows: Sequence[Row]) -> dict[str, Any]:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
        )
        tokenizer.decoder = decoders.Metaspace()
        special = ["<pad>", "<s>", "</s>", "<unk>"]
        trainer = trainers.BpeTrainer(
            vocab_size=self.options.vocabulary, special_tokens=special, show_progress=False
        )
        tokenizer.train_from_iterator((row[side] for row in rows for side in ("text", "label")), trainer)
        return {"tokenizer": tokenizer.to_str()}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.state["tokenizer"])

    def encode(self, row: Row) -> Example:
        whole = [self.tokenizer.encode(row.get(side, "")).ids + [END] for side in ("text", "label")]
        source, target = (ids[: self.max_length] for ids in whole)
        return Example(
            {"source": source, "target": target},
            length=max(len(source), len(target)),
            targets=len(target) if "label" in row else 0,
            truncated=[source, target] != whole,
        )

    def build_model(self) -> nn.Module:
        return Translator(
            self.tokenizer.get_vocab_size(), self.options.width, self.options.layers, self.max_length
        )

    def forward(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        so_far = nn.functional.pad(batch["target"][:, :-1], (1, 0), value=START)
        return model.decode(so_far, model.encode(batch["source"]), batch["source"])

    def loss(self, output: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Summed over each sentence's tokens. evenstep divides by the targets of the whole global batch."""
        surprise, is_target = -output.float().log_softmax(dim=2), batch["target"] != PAD
        of_target = surprise.gather(2, batch["target"][..., None])[..., 0]
        return {
            "words": (1 - self.options.smoothing) * (of_target * is_target).sum(dim=1),
            "smoothing": self.options.smoothing * (surprise.mean(dim=2) * is_target).sum(dim=1),
        }

    def predict(self, model: Any, output: Tensor, batch: dict[str, Tensor]) -> Tensor:
        source, memory = batch["source"], model.encode(batch["source"])
        so_far = torch.full_like(source[:, :1], START)
        for _ in range(min(self.config.max_new_tokens, self.max_length)):
            so_far = torch.cat([so_far, model.decode(so_far, memory, source)[:, -1:].argmax(dim=2)], dim=1)
            if (so_far == END).any(dim=1).all():
                break
        return so_far[:, 1:]

    def decode(self, row: Row, predicted: list[Any]) -> dict[str, Any]:
        ids = [*predicted[0], END]
        return super().decode(row, [self.tokenizer.decode(ids[: ids.index(END)])])

    def show(self, data: dict[str, Any]) -> str:
        return f"{self.tokenizer.decode(data['source'])} -> [[{self.tokenizer.decode(data['target'])}]]"
