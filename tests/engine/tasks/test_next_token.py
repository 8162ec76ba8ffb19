"""When the chunked head stands in for a language model's own methods."""

import pickle

import pytest
import torch
from torch.nn import functional

from evenstep.bases.next_token import summed_cross_entropy
from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task
from evenstep.lib.extensions import Conditions
from evenstep.lib.shapes import Shape
from tests.support.tasks import LanguageModel


def sped_up(task, on_cpu=True, **conditions):
    model, example = task.build_model().eval(), {"input_ids": [7, 8], "prompt": [7]}
    task.speed_up(model, Conditions(on_cpu, lambda: example, **conditions))
    return model


def batch_of(task, examples):
    return task.fast_paths.complete(task.collate(examples, None))


@pytest.mark.parametrize("name", ["causal-lm", "chat"])
def test_the_built_in_language_models_get_the_chunked_head(tiny, name):
    task = make_task(read_config("train", map(str, tiny.job(name))))
    model, batch = sped_up(task), batch_of(task, [{"input_ids": [7, 8, 9], "prompt": [7]}])
    model.get_output_embeddings().register_forward_hook(lambda *_: pytest.fail("whole logits were made"))
    task = pickle.loads(pickle.dumps(task))  # as for a loader worker on macOS or Windows
    assert task.loss(task.forward(model, batch), batch).shape == (1,)


def test_in_a_fixed_shape_dummy_examples_have_no_targets_and_unequal_weights_are_noted(tiny):
    task = make_task(read_config("train", map(str, tiny.job("language-model"))))
    model = sped_up(task, on_cpu=False, fixed_shapes=True)
    examples = [{"input_ids": ids} for ids in ([7, 8, 9, 10], [9, 7], [9, 7])]
    batch = task.fast_paths.complete(task.collate(examples, 8), Shape(3, 8, (1, 16)), real=2)
    assert batch["packed"]["take"].shape == (1, 16) and batch["predicting"].shape == (16,)
    for weights, are_alike in (([2.0, 1.0, 0.0], False), ([2.0, 2.0, 0.0], True)):
        losses = task.loss(task.forward(model, batch), batch)
        (losses * torch.tensor(weights)).sum().backward()
        assert (losses > 0).tolist() == [True, True, False]
        assert [bool(check) for check in task.fast_paths.unread_checks().values()] == [are_alike]


class RareToken(LanguageModel):
    def loss(self, logits, batch):
        weight = torch.ones(logits.shape[-1]).index_fill(0, torch.tensor(22), 5)
        return functional.cross_entropy(
            logits.transpose(1, 2), batch["labels"], weight, reduction="none"
        ).sum(1)


class OnlyInTraining(LanguageModel):
    def forward(self, model, batch):
        return self.logits(model, batch) * (2 if model.training else 1)


class Tempered(LanguageModel):
    def logits(self, model, batch):
        return super().logits(model, batch) / 2


class Guessing(LanguageModel):
    def predict(self, model, logits, batch):
        return logits[:, 0].argmax(dim=1)


class Masking(LanguageModel):
    def collate(self, examples, length):
        batch = super().collate(examples, length)
        return batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 8, -100)}


class Weighting(LanguageModel):
    def loss(self, logits, batch):
        return super().loss(logits, batch) * (batch["labels"] == 22).any(dim=1)


class MaskingLate(LanguageModel):
    def loss(self, logits, batch):
        return summed_cross_entropy(logits, batch["labels"].masked_fill(batch["labels"] == 22, -100))


class MaskingInPlace(LanguageModel):
    def loss(self, logits, batch):
        batch["labels"][batch["labels"] == 22] = -100
        return summed_cross_entropy(logits, batch["labels"])


@pytest.mark.parametrize("where", ["in a subclass", "in the task's own file"])
@pytest.mark.parametrize(
    "kind", [RareToken, OnlyInTraining, Tempered, Guessing, Masking, Weighting, MaskingLate, MaskingInPlace]
)
def test_an_edit_gives_the_same_with_the_fast_paths_as_without(tiny, kind, where):
    if where == "in the task's own file":  # so the edited methods are those of the class that asks for chunks
        kind = type(kind.__name__, (kind,), {"may_chunk_logits": True})
    config = read_config("train", map(str, tiny.job("language-model")))

    def results(task, model):
        for part in model.eval().modules():
            part.training = part is model  # in training, but with no dropout
        batch = batch_of(task, [{"input_ids": [7, 8, 22, 1]}, {"input_ids": [9, 10]}])
        output = task.forward(model, batch)
        loss = task.loss(output, batch)
        gradient = torch.autograd.grad(loss.sum(), model.get_input_embeddings().weight)
        return loss, gradient, task.predict(model, output, batch)

    fast, plain = kind(config), kind(config)
    torch.testing.assert_close(results(fast, sped_up(fast)), results(plain, plain.build_model()))
