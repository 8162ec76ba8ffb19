"""Tasks that draw random numbers, in the ways that can be keyed by example and in those that can't."""

import random

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from evenstep import Example, Task
from tests.support.broken import Model, Sound, with_model


def changed(change, **attributes):
    """`change` acts in training only."""
    return with_model(lambda self, h: change(self, h) if self.training else h, **attributes)


def drop(values):
    return functional.dropout(values, 0.3)


def mixed(hidden, order):
    return hidden + hidden[order, :1]


def zeros():
    layer = nn.Linear(8, 8)
    nn.init.zeros_(layer.weight)
    return layer


# Keyed

DropPath = changed(lambda self, h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.7))
Channels = changed(lambda self, h: functional.dropout1d(h.mT, 0.3).mT)
TimeFirst = changed(lambda self, h: drop(h.transpose(0, 1)).transpose(0, 1))
Flattened = changed(lambda self, h: drop(h.flatten(0, 1)).view_as(h))
Stacked = changed(lambda self, h: sum(drop(torch.cat([h, 2 * h])).chunk(2)))
StackedBehindZeros = changed(
    lambda self, h: h + self.last(sum(drop(torch.cat([h, 2 * h])).chunk(2))), last=zeros
)
LayerDrop = changed(lambda self, h: drop(h) if torch.rand([]) < 0.5 else h)
Recomputed = changed(lambda self, h: checkpoint(lambda x: drop(x).tanh(), h, use_reentrant=False))
Reentrant = changed(lambda self, h: checkpoint(lambda x: drop(x).tanh(), h, use_reentrant=True))
NotRecomputed = changed(lambda self, h: drop(h).tanh())


class Diffusion(Sound):
    """Its loss is random in evaluation too."""

    def forward(self, model, batch):
        ids = batch["inputs"]
        level = torch.randint(1, 10, (len(ids), 1), device=ids.device) / 10
        spread = torch.distributions.Normal(output := model(ids), level)
        return spread.rsample() + torch.randn_like(output) * torch.rand(len(ids), 1, device=ids.device)


class Transformer(Sound):
    class model(Model):
        def __init__(self):
            super().__init__()
            self.layers = nn.Transformer(8, 2, 1, 1, dim_feedforward=16, dropout=0.2)

        def forward(self, ids):
            hidden, padding = self.embedding(ids).transpose(0, 1), ids == 0
            masks = {f"{side}_key_padding_mask": padding for side in ("src", "tgt", "memory")}
            return self.head(self.layers(hidden, hidden, **masks))[..., 0].T


class Whisper(Task):
    sample, padding = "noise", {"words": 0}

    def read(self, source):
        return [{"seed": seed, "label": 0} for seed in range(20)]

    def encode(self, row):
        rng, count = np.random.RandomState(row["seed"]), 2 + row["seed"] % 5
        data = {"sound": rng.randn(4, 12).astype(np.float32), "words": rng.randint(1, 9, count)}
        return Example(data, count, count)

    def build_model(self):
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16, "layerdrop": 0.3}
        config = transformers.WhisperConfig(
            **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
            **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
            **{"vocab_size": 9, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 6, "init_std": 0.3},
            **{"dropout": 0.2, "attention_dropout": 0.2, "begin_suppress_tokens": None},
        )
        return transformers.WhisperForConditionalGeneration(config)

    def forward(self, model, batch):
        before = functional.pad(batch["words"][:, :-1], (1, 0))
        return model(batch["sound"], decoder_input_ids=before, use_cache=False).logits

    def loss(self, logits, batch):
        return functional.cross_entropy(logits.mT, batch["words"], ignore_index=0, reduction="none").sum(1)

    def predict(self, model, logits, batch):
        return logits[:, 0, 0]


# Not keyed

Recurrent = changed(
    lambda self, h: self.rnn(h)[0], rnn=lambda: nn.GRU(8, 8, 2, batch_first=True, dropout=0.3)
)
FromNumpy = changed(lambda self, h: h + h.new_tensor(np.random.randn(*h.shape)))
OneByOne = changed(lambda self, h: torch.stack([drop(one) for one in h]))
Mixup = changed(lambda self, h: mixed(h, torch.randperm(len(h))))
MixupBehindACoin = changed(
    lambda self, h: mixed(h, torch.arange(len(h)).roll(1)) if torch.rand(()) < 0.3 else h
)
UnkeyedAtRest = with_model(lambda self, h: h + h.new_tensor([[[random.random()]] for _ in h]))
OwnGenerator = with_model(
    lambda self, h: h + torch.randn(h.shape, generator=self.own), own=lambda: torch.Generator().manual_seed(0)
)


def late(draw):
    """The noise begins once the weights have moved, so the start can't see it."""

    def change(self, hidden):
        return (hidden + draw(hidden) if self.moved.abs() > 0 else hidden) + self.moved

    return changed(change, moved=lambda: nn.Parameter(torch.zeros(())))


LateTorch = late(torch.randn_like)
LateNumpy = late(lambda h: h.new_tensor(np.random.randn(*h.shape)))
LatePython = late(lambda h: random.random())


class Sampling(Sound):
    def predict(self, model, output, batch):
        return torch.multinomial(torch.ones(len(output), 1000), 1)[:, 0]


class InLoad(Sound):
    """As torchvision's transforms do, it ignores `rng`."""

    def load(self, data, rng):
        return data | {"value": data["value"] + torch.rand(()).item() + np.random.rand() + random.random()}


class InCollate(Sound):
    def collate(self, examples, length):
        batch = super().collate(examples, length)
        return batch | {"value": batch["value"] + torch.rand(len(examples))}


class LateInCollate(InCollate):
    """Only for a micro-batch that is larger than any that the start tries."""

    def collate(self, examples, length):
        return (InCollate if len(examples) > 8 else Sound).collate(self, examples, length)
