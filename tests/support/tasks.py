"""The tasks of the core tests, so that deleting a built-in task breaks none of them."""

import random
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from evenstep import Column, Example, Task, option
from evenstep.bases.classifying import LABEL, Classes, fit_classes
from evenstep.bases.next_token import next_token_labels, perplexity, summed_cross_entropy
from evenstep.bases.text import TEXT_NAMES, TextTask, text_column
from evenstep.lib.storage import digest
from evenstep.lib.tensors import IGNORED


class LanguageModel(TextTask):
    layouts = [(text_column(*TEXT_NAMES),)]
    auto_class, predicts_labels = "AutoModelForCausalLM", True
    may_chunk_logits = True

    def encode(self, row):
        ids = [*self.tokenizer(row["text"])["input_ids"], self.end_token()][: self.max_length]
        return Example({"input_ids": ids}, len(ids), targets=len(ids) - 1)

    def collate(self, examples, length):
        batch = self.collate_tokens(examples, length)
        return batch | {"labels": next_token_labels(batch, examples, length)}

    def forward(self, model, batch):
        return self.logits(model, batch)

    def loss(self, logits, batch):
        return summed_cross_entropy(logits, batch["labels"])

    def predict(self, model, logits, batch):
        return torch.stack([self.loss(logits, batch), (batch["labels"] != IGNORED).sum(dim=1).float()], dim=1)

    def measure(self, lines, loss):
        return {"perplexity": perplexity(loss)}


class CountingOneMore(LanguageModel):
    def encode(self, row):
        example = super().encode(row)
        return Example(example.data, example.length, targets=example.length)


class TokenizingLate(LanguageModel):
    """It uses the tokenizer's threads before the loader forks, and again in the worker."""

    def cache_key(self):
        return str(self.tokenizer(["sun"] * 8))

    def collate(self, examples, length):
        self.tokenizer(["sun"] * 8)
        return super().collate(examples, length)


class Classifier(TextTask):
    layouts = [(text_column(*TEXT_NAMES), Column("text_pair", flag="text_pair_column", optional=True), LABEL)]
    auto_class, metrics, report_kind = "AutoModelForSequenceClassification", ("accuracy", "f1"), "classes"

    class_names = property(lambda self: self.classes.names)

    def survey(self, rows):
        return fit_classes(rows, self.config, self.model_config)

    @cached_property
    def classes(self):
        return Classes(self.state, self.config, self.model_config)

    def encode(self, row):
        ids = self.tokenizer(row["text"], truncation=True, max_length=self.max_length)["input_ids"]
        return Example({"input_ids": ids, "label": self.classes.encode(row)}, len(ids), int("label" in row))

    def collate(self, examples, length):
        return self.collate_tokens(examples, length) | {
            "labels": torch.tensor([e["label"] for e in examples])
        }

    def head_settings(self):
        return self.classes.head_settings()

    def forward(self, model, batch):
        return self.logits(model, batch)

    def loss(self, output, batch):
        return functional.cross_entropy(output.float(), batch["labels"], reduction="none")

    def predict(self, model, output, batch):
        return self.classes.predict(output)

    def decode(self, row, predicted):
        return self.classes.decode(row, predicted[0])

    def metric_value(self, value):
        return self.classes.metric_value(value)


class Pictures(Task):
    """BatchNorm, down to a feature map of one pixel, and pixels that a loader worker makes."""

    @dataclass
    class Options:
        pictures: int = option(12, "How many.")

    sample = "noise"

    def read(self, source):
        return [{"seed": seed, "label": seed % 3} for seed in range(self.options.pictures)]

    def encode(self, row):
        return Example({"seed": row["seed"], "label": row["label"]})

    def load(self, data, rng):
        pixels = np.random.RandomState(data["seed"]).rand(1, 5, 5).astype(np.float32)
        return {
            "inputs": pixels[..., ::-1].copy() if rng and rng.random() < 0.5 else pixels,
            "label": data["label"],
        }

    def build_model(self):
        blocks = [(nn.Conv2d(width, 4, 3), nn.BatchNorm2d(4), nn.Tanh()) for width in (1, 4)]
        return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(4, 3))

    def loss(self, output, batch):
        return functional.cross_entropy(output, batch["label"], reduction="none")


class Vectors(Task):
    """Rows of noise for the two tasks below."""

    sample = "noise"

    def read(self, source):
        return [{"seed": seed, "label": 0} for seed in range(90)]

    def encode(self, row):
        return Example({"inputs": np.random.RandomState(row["seed"]).randn(2, 8).astype(np.float32)})


class Masks(Vectors):
    """Prints what dropout does to each micro-batch of the loop, and what `collate` drew for it."""

    def collate(self, examples, length):
        return super().collate(examples, length) | {
            "drawn": (random.random(), np.random.rand(), torch.rand(()))
        }

    def build_model(self):
        return nn.ModuleList([nn.Linear(8, 1), nn.Dropout(0.9)])

    def forward(self, model, batch):
        mask = model[1](torch.ones(len(batch["inputs"]), 10_000)) == 0
        if torch.is_grad_enabled():
            facts = f"mask {digest(mask.numpy())} drops {mask.float().mean()}, collate drew {batch['drawn']}"
            sys.stdout.write(f"{facts}\n")  # in one piece, since the processes share a file
        return model[0](batch["inputs"])

    def loss(self, output, batch):
        return output.square().sum(dim=(1, 2))


class InBatchNegatives(Vectors):
    def build_model(self):
        return nn.Linear(8, 4)

    def loss(self, output, batch):
        return -(output[:, 0] @ output[:, 1].T).log_softmax(dim=1).diagonal()

    def predict(self, model, output, batch):
        return output[:, 0, 0]
