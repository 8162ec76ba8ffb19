"""A PyTorch script, and its port."""

import json
import random

import numpy as np
import pytest
import torch
from evenstep.train import run
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from evenstep import DatasetTask, UserError
from evenstep.config import Config
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.optimizing import check_optimizers, own_optimizer, own_scheduler
from tests.support import faults
from tests.support.jobs import assert_same_run
from tests.support.launch import Group, read_lines

EPOCHS, BATCH = 3, 8


class Bars(Dataset):
    """Noise with a bright row, which is the class. Some have no label."""

    def __init__(self, count, seed):
        self.images = torch.rand(count, 1, 6, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] + (torch.arange(6) == index % 3)[:, None], index % 3 if index % 7 else -100


def make_cnn():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def make_sgd(model):
    groups = [{"params": model[0].parameters()}, {"params": model[4].parameters(), "weight_decay": 0.01}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def plain_script():
    torch.manual_seed(42)
    model, data = make_cnn(), Bars(29, seed=0)
    criterion, optimizer = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.2])), make_sgd(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], total_steps=EPOCHS * 4)
    losses = []
    for epoch in range(EPOCHS):
        order = np.random.RandomState([42, epoch]).permutation(len(data)).tolist()
        for images, labels in DataLoader(data, BATCH, sampler=order):
            loss = criterion(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
    images, labels = next(iter(DataLoader(Bars(10, seed=1), 10)))
    logits = model(images)
    right = (logits.argmax(dim=1) == labels)[labels >= 0]
    return losses, {"loss": criterion(logits, labels).item(), "accuracy": right.float().mean().item()}


def run_port(folder):
    class Port(DatasetTask):
        criterion = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.2]))

        def datasets(self):
            return Bars(29, seed=0), Bars(10, seed=1)

        def build_model(self):
            return make_cnn()

        def build_optimizer(self, model):
            return make_sgd(model)

        def build_scheduler(self, optimizer, steps):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], total_steps=steps)

    flags = {"batch_size": BATCH, "num_train_epochs": EPOCHS, "max_grad_norm": 0, "logging_steps": 1}
    run(task=Port, output_dir=folder, resume=True, report_to="none", **flags)


@pytest.mark.parametrize("processes", [[1], [2], [2, 1]], ids=["1 process", "2 processes", "resumed"])
def test_the_port_gives_the_scripts_losses(tmp_path, processes):
    for count in processes[:-1]:
        stopped = Group(run_port, tmp_path, processes=count, hooks=[faults.signal_in_step(5)]).wait()
        assert "Stopped by SIGTERM after step 5" in stopped.output
    port = Group(run_port, tmp_path, processes=processes[-1], folder=tmp_path).wait().ok()
    losses, metrics = plain_script()
    assert [line["loss"] for line in port.steps] == pytest.approx(losses, rel=1e-4)
    assert {name: port.metrics[name] for name in metrics} == pytest.approx(metrics, rel=1e-4)
    assert ("Resuming" in port.output) == (len(processes) > 1) and "Warning" not in port.output
    assert [line["item"] for line in port.predictions if "label" not in line] == [0, 7]


def run_jittered(folder):
    class Noise(Bars):
        def __getitem__(self, index):
            return torch.ones(1), torch.rand(1) + np.random.rand() + random.random()

    class Jittered(DatasetTask):
        criterion = nn.L1Loss()

        def datasets(self):
            return Noise(6, seed=0), Noise(3, seed=0)

        def build_model(self):
            return nn.Linear(1, 1)

    run(task=Jittered, output_dir=folder, learning_rate=0, logging_steps=1, eval_strategy="epoch")


def test_random_transforms_are_new_in_each_epoch_and_alike_on_any_processes(tmp_path):
    logs = []
    for count in (1, 3):
        Group(run_jittered, tmp_path / str(count), processes=count).wait().ok()
        logs.append(
            [line.get("loss") or line["eval_loss"] for line in read_lines(tmp_path / f"{count}/log.jsonl")]
        )
    assert logs[0] == pytest.approx(logs[1], rel=1e-5)
    assert len(set(logs[0][::2])) == 3 and len(set(logs[0][1::2])) == 1
    assert not json.loads((tmp_path / "1/run.json").read_text())["state"]


def task_of(criterion, items, flags=None, **members):
    members = {"criterion": criterion, "datasets": lambda self: (items, None), "build_model": None} | members
    return type("Mine", (DatasetTask,), members)(Config(**flags or {}))


WEIGHT = torch.tensor([0.3, 1.0, 2.5])
CLASSES = torch.tensor([[0, 1, 2, 2], [1, 1, 1, 1], [2, 0, 1, 1], [0, 0, 0, 2], [2, 1, 0, 1]])


@pytest.mark.parametrize(
    ("criterion", "shape", "targets"),
    [
        (nn.CrossEntropyLoss(ignore_index=1), (3, 4), CLASSES),
        (nn.CrossEntropyLoss(WEIGHT, ignore_index=1, label_smoothing=0.2), (3, 4), CLASSES.int()),
        (nn.CrossEntropyLoss(WEIGHT), (4,), None),
        (nn.NLLLoss(WEIGHT), (3,), CLASSES[:, 0]),
        (nn.MultiMarginLoss(weight=WEIGHT), (3,), CLASSES[:, 0]),
        (nn.MultiLabelSoftMarginLoss(), (4,), CLASSES % 2),
        (nn.BCEWithLogitsLoss(pos_weight=torch.arange(4.0)), (4,), CLASSES % 2),
        (nn.KLDivLoss(reduction="batchmean"), (4,), CLASSES / 4),
        (nn.HuberLoss(), (2, 2), CLASSES.reshape(5, 2, 2).double()),
        (nn.MSELoss(), (), CLASSES[:, 0]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_the_sums_over_the_counts_are_the_criterions_mean(criterion, shape, targets):
    if targets is None:  # a probability for each class
        shape, targets = (3,), torch.rand(5, 3).softmax(dim=1)
    outputs = torch.randn(5, *shape)
    task = task_of(criterion, TensorDataset(outputs, targets))
    loaded = [task.load({"role": "train", "item": item}, None) for item in range(5)]
    sums = [task.loss(batch["inputs"], batch) for batch in (task.collate([one], None) for one in loaded)]
    expected = criterion(outputs, default_collate(loaded)["targets"])
    assert (sum(sums) / sum(map(task.count_targets, loaded))).item() == pytest.approx(
        expected.item(), rel=1e-5
    )


class Focal(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output, target) ** 2


PAIRS = [(torch.ones(2), 1.0)] * 4


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (task_of(Focal(), PAIRS), "Focal can't be split .* define `loss"),
        (task_of(nn.CTCLoss(), PAIRS), "CTCLoss"),
        (task_of(nn.MSELoss(reduction="sum"), PAIRS), "reduction='sum'"),
        (task_of(nn.functional.mse_loss, PAIRS), "mse_loss"),
        (task_of(None, PAIRS), "Set `criterion`"),
        (task_of(nn.MSELoss(), DataLoader(PAIRS)), r"DataLoader.*`\.dataset`"),
        (task_of(nn.MSELoss(), [{"x": 1}]), "Item 0 .* not a pair"),
        (task_of(nn.MSELoss(), [(torch.ones(n), 1.0) for n in (1, 2, 3)]), "padding = "),
        (task_of(nn.MSELoss(), PAIRS), r"shape \(2, 2\) and the targets \(2,\)"),
    ],
    ids=range(9),
)
def test_what_cannot_be_matched_is_refused_by_name(task, words):
    with pytest.raises(UserError, match=words):
        examples = load_splits(task, task.config)[0].examples
        batch = task.collate([task.load(examples.data[index], None) for index in (0, 1)], None)
        task.loss(batch["inputs"], batch)


def test_floats_of_uneven_length_are_padded_as_floats():
    items = [(np.full((length, 2), 0.5), 0) for length in (1, 3)]
    task = task_of(nn.CrossEntropyLoss(), items, padding={"inputs": 0})
    inputs = task.collate([task.load({"role": "train", "item": item}, None) for item in (0, 1)], 4)["inputs"]
    assert inputs.dtype == torch.float32 and inputs[..., 1].tolist() == [[0.5, 0, 0, 0], [0.5, 0.5, 0.5, 0]]


def run_unmasked(folder):
    class Unmasked(DatasetTask):
        criterion, padding = nn.MSELoss(), {"inputs": 0}

        def datasets(self):
            return [(torch.randn(2 + n // 4, 1), 1.0) for n in range(12)], None

        def build_model(self):
            return nn.Linear(1, 1)

        def forward(self, model, batch):
            return model(batch["inputs"]).mean(dim=(1, 2))

    run(task=Unmasked, output_dir=folder, logging_steps=1, report_to="none")


def test_a_model_that_padding_would_change_gets_none(tmp_path):
    one, two = (
        Group(run_unmasked, tmp_path / str(n), processes=n, folder=tmp_path / str(n)).wait() for n in (1, 2)
    )
    assert_same_run(two, one.ok())


def test_other_targets_change_the_digest_that_a_resume_compares():
    tasks = (task_of(nn.MSELoss(), [(torch.ones(1), y)] * 30) for y in (1.0, 2.0))
    first, second = (load_splits(task, task.config)[0] for task in tasks)
    assert first.digest != second.digest


def test_an_optimizer_or_a_schedule_that_the_loop_cannot_use_is_refused(monkeypatch):
    def build(optimizer_for, scheduler_for=None, **flags):
        members = {"build_optimizer": lambda self, model: optimizer_for(model)}
        members["build_scheduler"] = lambda self, optimizer, steps: scheduler_for(optimizer)
        task = task_of(None, None, flags, **members)
        optimizer = own_optimizer(task, model := make_cnn())
        check_optimizers(task, task.config, model, [optimizer])
        own_scheduler(task, optimizer, 5)

    with pytest.raises(UserError, match="leaves out `0.weight` and `0.bias`.*--freeze"):
        build(lambda model: torch.optim.SGD(model[4].parameters()))
    with pytest.raises(UserError, match="must return a torch Optimizer, not NoneType"):
        build(lambda model: None)
    with pytest.raises(UserError, match="ReduceLROnPlateau"):
        build(make_sgd, torch.optim.lr_scheduler.ReduceLROnPlateau)
    warnings = []
    monkeypatch.setattr("evenstep.engine.model.optimizing.logger.warning", warnings.append)
    build(make_sgd, torch.optim.lr_scheduler.ConstantLR, learning_rate=0.3)
    assert len(warnings) == 1 and "--learning_rate does nothing" in warnings[0]
