"""A sound little task, and one with each mistake that --check must name."""

import random

import torch
from torch import nn
from torch.nn import functional

from evenstep import Example, Task
from evenstep.lib.extensions import Extensions, FastPaths


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 1)

    def change(self, hidden):
        return hidden

    def pool(self, hidden, real):
        return (hidden * real).sum(1) / real.sum(1)

    def forward(self, ids):
        hidden = self.change(self.embedding(ids))
        return self.head(torch.tanh(hidden + self.pool(hidden, (ids != 0)[..., None])[:, None]))[..., 0]


class Sound(Task):
    sample, padding, model = "made up", {"inputs": 0}, Model

    def read(self, source):
        rng = random.Random(0)
        return [
            {"ids": rng.choices(range(1, 10), k=rng.randint(2, 20)), "label": rng.random()} for _ in range(40)
        ]

    def encode(self, row):
        return Example({"inputs": row["ids"], "value": row["label"]}, len(row["ids"]), len(row["ids"]))

    def build_model(self):
        return self.model()

    def errors(self, output, batch):
        return (output - batch["value"][:, None]).square() * (batch["inputs"] != 0)

    def loss(self, output, batch):
        return self.errors(output, batch).sum(1)

    def predict(self, model, output, batch):
        return output[:, 0]


def with_model(change, **attributes):
    def init(self):
        Model.__init__(self)
        for name, make in attributes.items():
            setattr(self, name, make())

    return type("Variant", (Sound,), {"model": type("Net", (Model,), {"__init__": init, "change": change})})


def with_loss(loss):
    return type("Variant", (Sound,), {"loss": loss})


MovedByHand = with_model(
    lambda self, h: h * self.scale.to(h.device) * torch.tensor(2.0), scale=lambda: torch.ones(8)
)
MadeOnTheInputsDevice = with_model(lambda self, h: h + torch.ones(8, device=h.device) + h.new_ones(8))
LooseTensor = with_model(lambda self, h: h * self.scale, scale=lambda: torch.ones(8))
PlainList = with_model(lambda self, h: self.layers[0](h), layers=lambda: [nn.Linear(8, 8)])
MadeOnTheCpu = with_model(
    lambda self, h: h + self.places(torch.arange(h.shape[1])), places=lambda: nn.Embedding(99, 8)
)
MadeOnCuda = with_model(lambda self, h: h + torch.ones(8, device="cuda:0"))
MovedToCuda = with_model(lambda self, h: h + torch.ones(8).cuda())
Unused = with_model(lambda self, h: h, spare=lambda: nn.Linear(8, 8))
Normed = with_model(lambda self, h: self.norm(h.mT).mT, norm=lambda: nn.BatchNorm1d(8))
Renormed = with_model(lambda self, h: h, embedding=lambda: nn.Embedding(10, 8, max_norm=1))
CoupledInTraining = with_model(lambda self, h: h - h[:, :1].mean(0) * self.training)
BatchMean = with_loss(lambda self, out, batch: self.errors(out, batch).mean())
TokenMean = with_loss(lambda self, out, batch: self.errors(out, batch).sum(1) / (batch["inputs"] != 0).sum(1))
DividedByBatch = with_loss(lambda self, out, batch: self.errors(out, batch).sum(1) / len(out))
FlatLoss = with_loss(lambda self, out, batch: self.errors(out, batch).flatten())
Broadcast = with_loss(lambda self, out, batch: (out[:, :1] - batch["value"]).square().sum(1))
BroadcastInLoss = with_loss(
    lambda self, out, batch: functional.mse_loss(out[:, :1], batch["value"], reduction="none")[:, 0]
)
Coupled = with_loss(lambda self, out, batch: self.errors(out - out[:, :1].mean(0), batch).sum(1))
WeightsOnTheTask = with_loss(lambda self, out, batch: self.errors(out * self.weight, batch).sum(1))
WeightsOnTheTask.weight = torch.ones(1)


class NoMask(Sound):
    class model(Model):
        def pool(self, hidden, real):
            return hidden.mean(1)


class NoMaskAndNormed(NoMask):
    class model(NoMask.model, Normed.model):
        pass


class WrongView(Sound):
    def forward(self, model, batch):
        return model.embedding(batch["inputs"][:, :1]).view(-1, 4)


class Wrapped(Sound):
    def build_model(self):
        return nn.DataParallel(Model())


class Pairs(Sound):
    """It works as long as no micro-batch has a single row."""

    def forward(self, model, batch):
        if len(batch["inputs"]) == 1:
            raise ValueError("one row")
        return model(batch["inputs"])


class FastButWrong(Sound, Extensions):
    """Only on the longest row, and only in the gradient."""

    def _extensions(self):
        return self

    def speed_up(self, model, conditions):
        model.change = lambda hidden: hidden if hidden.shape[1] < 20 else 2 * hidden - hidden.detach()
        return FastPaths()


class Fussy(Sound):
    """Its `collate` takes the examples apart and expects no length, and its model counts its calls."""

    def collate(self, examples, length):
        assert length is None
        values = torch.tensor([example.pop("value") for example in examples])
        return super().collate(examples, length) | {"value": values}

    def build_model(self):
        model = Model()
        model.calls = 0
        model.register_buffer("seen", torch.zeros(()), persistent=False)
        return model

    def forward(self, model, batch):
        if torch.is_grad_enabled():
            print(f"calls before: {model.calls} and {model.seen:.0f}")
        model.calls += 1
        model.seen += 1
        return model(batch["inputs"])
