"""The promise, for every task: how a step is split, and over how many processes, changes nothing.

For your own task:  pytest tests/engine/test_exactness.py --train-flags "--task my.py:Mine ..."
"""

import numpy as np
import pytest
import torch

from evenstep.cli.flags import read_config
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.building import build_on_cpu, make_task
from evenstep.engine.model.module import named
from evenstep.lib.extensions import extensions_of
from tests.support import faults
from tests.support.jobs import DROPPING, EXACT, assert_same_predictions, assert_same_run, own_task
from tests.support.launch import evaluate, train

STEPS, BATCH = 5, 5
FLAGS = (*EXACT, "--batch_size", BATCH, "--max_steps", STEPS)


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *job, *FLAGS).ok()


def test_one_process_matches_a_plain_torch_loop(job, alone):
    """The plain loop takes one example at a time, so it knows no padding, no planner and no fast path."""
    task = make_task(read_config("train", map(str, [*job, *FLAGS])))
    trained = make_task(read_config("eval", ["--model", str(alone.folder)]))
    task.state = trained.state
    examples = load_splits(task, task.config)[0].examples.with_targets()
    module = build_on_cpu(task, task.config)
    module.train()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / STEPS)
    orders = [np.random.RandomState([42, epoch]).permutation(len(examples)) for epoch in range(STEPS)]
    batches = [
        (e, order[i : i + BATCH]) for e, order in enumerate(orders) for i in range(0, len(order), BATCH)
    ]

    assert len(alone.steps) == STEPS
    for line, (epoch, batch) in zip(alone.steps, batches):
        loaded = [task.load(examples.data[i], np.random.default_rng([42, epoch, i])) for i in batch]
        sums = [sum(module(task.collate([data], None), 1).values()) for data in loaded]
        count_targets = extensions_of(task).count_targets
        counts = map(count_targets, loaded) if count_targets else examples.targets[batch]
        loss = torch.cat(sums).sum() / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(
        build_on_cpu(trained, trained.config).state_dict(), module.state_dict(), atol=1e-5, rtol=0
    )


def miscounted(flags):
    """The examples whose targets are neither 1 nor the number of positions that their loss depends on."""
    task = make_task(read_config("train", map(str, flags)))
    examples, model = (
        load_splits(task, task.config)[0].examples.with_targets(),
        build_on_cpu(task, task.config).model.eval(),
    )
    for data, targets in zip(examples.data[:8], examples.targets):
        output = task.forward(model, batch := task.collate([task.load(data, None)], None))
        if isinstance(output, torch.Tensor) and output.ndim == 3 and not extensions_of(task).count_targets:
            (gradient,) = torch.autograd.grad(sum(named(task.loss(output, batch), 1).values()), output)
            # The classes lie on the last axis, or are the positions, as for the two ends of a span.
            if targets not in (1, gradient.any(dim=2).sum(), gradient.any(dim=1).sum()):
                yield data


def test_an_examples_targets_are_the_positions_that_its_loss_depends_on(job):
    """The plain loop divides by the task's own count, and so can't see a wrong one."""
    assert not list(miscounted(job))


def test_a_wrong_count_of_targets_is_seen(tiny):
    assert list(miscounted([*tiny.job("language-model"), "--task", own_task("CountingOneMore")]))


@pytest.mark.parametrize(
    ("processes", "cut"),
    [(2, ["--max_micro_batch_size", 2, "--gradient_checkpointing"]), (3, [])],
    ids=["2 processes, cut finer", "3 processes"],
)
def test_any_layout_gives_the_same_run(job, alone, tmp_path, processes, cut):
    assert_same_run(train(tmp_path, *job, *FLAGS, *cut, processes=processes), alone)


def test_eval_needs_only_the_run_folder_from_any_directory(job, alone, tmp_path):
    flags = ["--model", alone.folder, "--max_micro_batch_size", 1, "--fast_paths", "false"]
    assert_same_predictions(evaluate(tmp_path, *flags, cwd=tmp_path).ok(), alone)


def test_with_dropout_a_run_moves_from_2_processes_to_3_5_and_1(job, tmp_path):
    """Each count takes a full batch and, with the tiny jobs, a last one of fewer examples than processes."""
    flags = [*job, *DROPPING, "--batch_size", 9, "--max_steps", 7]
    ways = {2: [], 3: ["--gradient_checkpointing"], 5: ["--fast_paths", "false"]}
    for step, (processes, way) in zip((2, 4, 6), ways.items()):
        hooks = [faults.signal_in_step(step)]
        stopped = train(tmp_path / "moved", *flags, *way, "--resume", processes=processes, hooks=hooks)
        assert stopped.status == 143, stopped.output
    assert_same_run(train(tmp_path / "moved", "--resume"), train(tmp_path / "whole", *flags).ok())
