"""Fixed shapes, without a device: padding and the number of shapes follow from the plan alone."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from evenstep.config import Config
from evenstep.engine.batching.buckets import best_lengths
from evenstep.engine.batching.planner_setup import evaluation_batches, make_buckets
from evenstep.engine.batching.planning import Planner
from evenstep.engine.data.examples import Examples
from evenstep.engine.data.global_batches import global_batches
from evenstep.engine.model.module import Dependence


def planned(median, longest, batch_size, *, training=True, dependence=None, **settings):
    """The fraction of padding, and the shapes, of steps that the buckets were not chosen on."""
    rng = random.Random(0)
    lengths = [min(longest, 2 + int(median * rng.lognormvariate(0, 0.7))) for _ in range(6400)]
    examples = Examples([{}] * len(lengths), np.array([[n, size, 1, 0, 1] for n, size in enumerate(lengths)]))
    config, split = Config(batch_size=batch_size), SimpleNamespace(examples=examples)
    module = SimpleNamespace(
        dependence={training: dependence or Dependence()}, task=SimpleNamespace(generates=False)
    )
    planner = Planner(**{"overhead": 400, "max_tokens": 16384} | settings)
    planner.buckets = make_buckets(planner, module, config, split, longest, training)
    batches = list(itertools.islice(global_batches(examples, config, 10_000), 200))
    batches = batches if training else evaluation_batches(module, config, split, planner.processes)
    steps = [batch.examples.lengths.tolist() for batch in batches]
    shapes = [p.shape for step in steps for n in range(planner.processes) for p in planner.plan(step, n)]
    return 1 - sum(map(sum, steps)) / sum(math.prod(shape.computed) for shape in shapes), set(shapes)


@pytest.mark.parametrize("chips", [1, 8])
@pytest.mark.parametrize(("median", "longest", "size"), [(9, 64, 64), (90, 256, 8)])
def test_packing_leaves_little_padding_in_few_shapes(median, longest, size, chips):
    padding, shapes = planned(median, longest, size * chips, processes=chips, packed=True)
    assert padding < 0.15 and len(shapes) <= 6


def test_without_packing_short_examples_come_in_larger_micro_batches():
    padding, shapes = planned(20, 1024, 256)
    assert 1 - padding > 4 * 27 / 1024 and len(shapes) == 2  # four times the real tokens of a single shape
    assert len({shape.size for shape in shapes}) > 1
    assert all(shape.size * shape.length <= 16384 for shape in shapes)


def test_batch_norm_gets_one_size():
    _, shapes = planned(20, 1024, 256, dependence=Dependence(batch_norm=True))
    assert {shape.size for shape in shapes} == {16}


def test_evaluation_is_sized_by_tokens_and_not_by_the_batch_size():
    padding, shapes = planned(9, 64, 8, training=False, processes=8)
    assert padding < 0.45 and len(shapes) <= 3 and min(shape.size for shape in shapes) >= 16


def test_virtual_devices_get_the_same_shapes_on_any_number_of_chips():
    one, four = (planned(9, 64, 64, packed=True, virtual_devices=4, processes=n) for n in (1, 4))
    assert one == four and any(shape.packed for shape in one[1])


@pytest.mark.parametrize("seed", range(10))
def test_the_rungs_are_the_best_there_are(seed):
    rng = random.Random(seed)
    needs = [8 * rng.randint(1, 12) for _ in range(30)]

    def cost(rungs):
        return sum(min(rung for rung in rungs if rung >= need) + need * len(rungs) / 100 for need in needs)

    others = (chosen for count in range(3) for chosen in itertools.combinations(set(needs), count))
    assert cost(best_lengths(needs, 3)) == pytest.approx(
        min(cost({*chosen, max(needs)}) for chosen in others)
    )
