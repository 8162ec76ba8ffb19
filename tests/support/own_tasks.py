"""Tasks one step off the examples, as people write them."""

import copy
import csv
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from evenstep import Column, DatasetTask, Example, Task
from evenstep.tasks import TextTask, pad

VOID = 255


class Preferences(TextTask):
    """DPO, with the reference as a copy that the task keeps. Its labels aren't shifted, and come in pairs."""

    layouts = [(Column("prompt"), Column("chosen"), Column("rejected"))]
    auto_class = "AutoModelForCausalLM"

    def encode(self, row):
        pair = self.tokenizer([f"{row['prompt']} {row[key]}" for key in ("chosen", "rejected")])["input_ids"]
        return Example({"pair": pair}, 2 * max(map(len, pair)))

    def collate(self, examples, length):
        texts, length = [ids for example in examples for ids in example["pair"]], length and length // 2
        batch = self.collate_tokens([{"input_ids": ids} for ids in texts], length)
        return batch | {"labels": pad(texts, -100, length)}

    def build_model(self):
        self.reference = copy.deepcopy(model := super().build_model()).eval().requires_grad_(False)
        return model

    def forward(self, model, batch):
        own, before = (
            functional.cross_entropy(
                one(**batch["inputs"]).logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none"
            )
            for one in (model, getattr(model, "reference", None) or self.reference)
        )
        return (before - own).sum(dim=1).view(-1, 2) @ own.new_tensor([0.1, -0.1])

    def loss(self, margin, batch):
        return functional.softplus(-margin)


class ReferenceInside(Preferences):
    def build_model(self):
        model = TextTask.build_model(self)
        model.reference = copy.deepcopy(model).requires_grad_(False)
        return model


class OwnHead(TextTask):
    """A layer that transformers knows nothing of."""

    layouts, auto_class = [(Column("text"),)], "AutoModel"

    def encode(self, row):
        return Example({"input_ids": (ids := self.tokenizer(row["text"])["input_ids"])}, len(ids))

    def collate(self, examples, length):
        return self.collate_tokens(examples, length)

    def build_model(self):
        model = super().build_model()
        model.head = nn.Linear(16, 1)
        return model

    def forward(self, model, batch):
        return model.head(self.run(model, batch).last_hidden_state[:, 0])[:, 0]

    def loss(self, output, batch):
        return (output - 3).square()


class Weather(Task):
    """Its label isn't called `label`."""

    layouts = [(Column("heat", kind="raw"), Column("rain", kind="label", is_label=True))]
    metrics = ("accuracy",)

    def encode(self, row):
        return Example({"inputs": [float(row["heat"])], "rain": row.get("rain", 0)}, 1, int("rain" in row))

    def build_model(self):
        return nn.Linear(1, 2)

    def loss(self, output, batch):
        return functional.cross_entropy(output, batch["rain"], reduction="none")

    def predict(self, model, output, batch):
        return output.argmax(dim=1)


class WithoutLabels(Weather):
    def decode(self, row, predicted):
        return {"prediction": predicted[0]}


class MeasuringAlone(Weather):
    metrics = ()

    def measure(self, lines, loss):
        return {"rows": len(lines)}


class Mistyped(Weather):
    metrics = ("./acuracy.py",)


class WeatherItems(DatasetTask):
    criterion = nn.CrossEntropyLoss()

    def table(self, path):
        rows = list(csv.DictReader(Path(path).read_text().splitlines()))
        heat = torch.tensor([[float(row["heat"])] for row in rows])
        if "rain" not in rows[0]:
            return TensorDataset(heat)
        return TensorDataset(heat, torch.tensor([int(row["rain"]) for row in rows]))

    def datasets(self):
        paths = self.config.train_data, self.config.eval_data
        return [path and self.table(path) for path in paths]

    def build_model(self):
        return nn.Linear(1, 2)


def masks(count):
    """Each has over 1,000 pixels, and another number of them is void."""
    truth = torch.randint(3, (count, 36, 36), generator=torch.Generator().manual_seed(count))
    images = truth[:, None] + torch.rand(count, 1, 36, 36, generator=torch.Generator().manual_seed(0))
    for index, mask in enumerate(truth):
        mask[: 3 * index] = VOID
    return images, truth


def dice_loss(output, truth):
    counted = (truth != VOID)[:, None]
    said, true = output.softmax(dim=1) * counted, functional.one_hot(truth % VOID, 3).movedim(3, 1) * counted
    return 1 - 2 * (said * true).sum(dim=(1, 2, 3)) / (said + true).sum(dim=(1, 2, 3))


class Masks(DatasetTask):
    criterion, metrics = nn.CrossEntropyLoss(ignore_index=VOID), ("accuracy",)

    def datasets(self):
        return TensorDataset(*masks(7)), TensorDataset(*masks(5))

    def build_model(self):
        return nn.Conv2d(1, 3, 1)


class Dice(Masks):
    def loss(self, output, batch):
        return {"pixels": super().loss(output, batch), "dice": dice_loss(output, batch["targets"])}


class CountedDice(Dice):
    def loss_counts(self, data):
        return {"dice": 1}


class MiscountedDice(Dice):
    def loss_counts(self, data):
        return {"dise": 1}


class Follower(DatasetTask):
    """It learns from a companion with dropout and BatchNorm, neither of which may be on."""

    def datasets(self):
        return [(point, 0) for point in torch.randn(14, 4)], None

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))

    def build_companion(self, model):
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    def loss(self, output, batch):
        assert not any(part.training for part in batch["companion"].modules())
        return (output - batch["companion"](batch["inputs"])).square().sum(dim=1)
