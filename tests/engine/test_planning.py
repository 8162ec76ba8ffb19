import itertools
import math
import random
from dataclasses import replace

import pytest

from evenstep.engine.batching.buckets import Buckets
from evenstep.engine.batching.planning import Planner, micro_batch_overhead
from evenstep.lib.shapes import deal, widest


def random_case(rng):
    longest = rng.choice([1, 5, 60, 2000])
    lengths = [
        math.ceil(longest * rng.random() ** rng.choice([1, 4])) or 1 for _ in range(rng.randint(1, 150))
    ]
    planner = Planner(
        processes=rng.choice([1, 2, 3, 7, 16]),
        overhead=rng.choice([0.5, 64, 1e6]),
        max_examples=rng.choice([1, 2, 9, math.inf]),
        max_tokens=rng.choice([1, 100, 5000, math.inf]),
        packed=rng.random() < 0.4,
        lockstep=rng.random() < 0.3,
    )
    speeds = [rng.uniform(0.05, 3) for _ in range(planner.processes)] if rng.random() < 0.5 else None
    if rng.random() < 0.3:
        rungs = tuple(sorted(rng.randint(1, 3 * longest) for _ in range(3)))
        kind = rng.choice([{"budget": planner.max_tokens}, {"sequences": rng.randint(1, 3)}])
        planner.buckets = Buckets(rng.randint(1, 8), max(lengths), lengths=rungs, **kind)
    return lengths, planner, [planner.plan(lengths, process, speeds) for process in range(planner.processes)]


@pytest.mark.parametrize("seed", range(6))
def test_every_example_is_used_once_within_the_limits(seed):
    rng = random.Random(seed)
    for _ in range(100):
        lengths, planner, plans = random_case(rng)
        cuts = [cut for plan in plans for cut in plan]
        assert sorted(member for cut in cuts for member in cut.members) == list(range(len(lengths)))
        assert all(plans) and all(cut.size >= max(1, len(cut.members)) for cut in cuts)
        if planner.lockstep or planner.buckets:
            assert len({tuple(cut.shape for cut in plan) for plan in plans}) == 1
        for cut in cuts:
            own = [lengths[member] for member in cut.members]
            if planner.buckets:
                assert cut.size == cut.shape.size and max(own, default=0) <= cut.shape.length
                assert cut.size == 1 or cut.size * cut.shape.length <= planner.buckets.budget
                filled = own + (own[-1:] or [min(lengths)]) * (cut.size - len(own))
                assert widest(deal(filled, cut.shape.computed[0]), filled) <= cut.shape.computed[1]
            else:
                assert len(own) <= planner.max_examples
                assert len(own) <= 1 or planner.tokens(own) <= planner.max_tokens
        if not (planner.lockstep or planner.buckets):
            for plan in plans:
                tokens = [planner.tokens([lengths[member] for member in cut.members]) for cut in plan]
                assert tokens[-1] == min(tokens)


@pytest.mark.parametrize("seed", range(2))
def test_virtual_groups_are_the_same_on_any_number_of_processes_and_kinds_stay_apart(seed):
    rng = random.Random(seed)
    for _ in range(100):
        lengths, planner, _ = random_case(rng)
        planner.virtual_devices = devices = rng.choice([None, 1, 4, 9])
        if planner.buckets and devices:
            planner.buckets = replace(
                planner.buckets, size=math.ceil(len(lengths) / devices), budget=math.inf
            )
        kinds = None if planner.buckets or rng.random() < 0.5 else [length % 3 for length in lengths]
        plans = [planner.plan(lengths, process, kinds=kinds) for process in range(planner.processes)]
        groups = sorted(cut.members for plan in plans for cut in plan if cut.members)
        assert sorted(sum(groups, [])) == list(range(len(lengths))) and all(plans)
        assert not planner.lockstep or len({len(plan) for plan in plans}) == 1
        assert not kinds or all(len({kinds[member] for member in group}) == 1 for group in groups)
        if devices:
            assert groups == sorted(
                cut.members for cut in replace(planner, processes=1).plan(lengths, 0, None, kinds)
            )
            assert kinds or groups == [list(range(len(lengths)))[n::devices] for n in range(len(groups))]
            assert plans[0][-1].members[0] == 0


def cost(planner, lengths, groups):
    return sum(planner.overhead + planner.tokens([lengths[i] for i in group]) for group in groups)


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_there_is(seed):
    rng = random.Random(seed)
    lengths = sorted((rng.randint(1, 200) for _ in range(9)), reverse=True)
    planner = Planner(overhead=rng.choice([10, 60, 300]))
    every_cut = (
        [range(a, b) for a, b in itertools.pairwise([0, *places, 9])]
        for count in range(9)
        for places in itertools.combinations(range(1, 9), count)
    )
    planned = [cut.members for cut in planner.plan(lengths, 0)]
    assert cost(planner, lengths, planned) == min(cost(planner, lengths, groups) for groups in every_cut)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("speeds", [[1, 1, 1, 1], [2, 1], [1, 3, 1]])
def test_processes_finish_together(packed, speeds):
    rng = random.Random(0)
    lengths, planner = [rng.randint(5, 200) for _ in range(256)], Planner(len(speeds), packed=packed)
    times = [
        cost(planner, lengths, [cut.members for cut in planner.plan(lengths, process, speeds)]) / speed
        for process, speed in enumerate(speeds)
    ]
    assert max(times) < 1.1 * min(times)


def test_a_small_batch_is_cut_on_a_cpu_and_not_on_a_gpu():
    lengths = [50, 48, *[12] * 30]
    plans = {
        d: Planner(overhead=micro_batch_overhead(d, 67e6, 43e6)).plan(lengths, 0) for d in ("cpu", "cuda")
    }
    assert (len(plans["cpu"]), len(plans["cuda"])) == (2, 1)


def test_fsdp_cuts_only_where_that_saves_more_than_it_sends():
    lengths = list(range(8, 1025, 8))
    assert len(Planner(8, 241, packed=True, lockstep=True).plan(lengths, 0)) == 1
    quiet, sending = (micro_batch_overhead("cuda", 8e9, 7.5e9, sent) for sent in (0, 8 * 8e9))
    assert [len(Planner(8, cost, lockstep=True).plan(lengths, 0)) for cost in (quiet, sending)] == [6, 2]
