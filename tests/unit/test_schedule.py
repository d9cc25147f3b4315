"""Schedules, learning rates, placement, routing, packing and islands, none of which needs torch."""

from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymt.config.schema import TrainSettings
from raymt.planning.islands import find_islands
from raymt.planning.packing import make_packs
from raymt.planning.placement import Placement, duration, place, waves
from raymt.planning.schedule import Cycle, Schedule, learning_rate
from raymt.planning.tasks import Phase, Task, in_rounds, sampling_shares


def task(source, target, share=1.0, kind="supervised"):
    return Task(source, target, kind, share, ((f"{kind}{source}{target}", 1.0),))


def schedule_of(tasks, **settings):
    languages = sorted({code for t in tasks for code in t.direction})
    return Schedule(
        [Phase("main", 0, tuple(in_rounds(tasks, languages)))], TrainSettings(**settings)
    )


def all_pairs(count):
    return [task(*pair) for pair in permutations("abcdefghij"[:count], 2)]


def needs_of(schedule, step):
    """Return the modules of each micro-batch in a step, as a modular model would have them."""
    tasks = [micro.task for micro in schedule.microbatches(step)]
    return [
        ((f"enc/{t.source}", f"emb/{t.source}"), (f"dec/{t.target}", f"emb/{t.target}"))
        for t in tasks
    ]


def placed(schedule, workers, replicas=True):
    """Return a placement for the schedule's first 60 steps, and those steps' needs."""
    steps = [needs_of(schedule, step) for step in range(60)]
    needs = [need for step in steps for need in step]
    sizes = {module: 1 for need in needs for side in need for module in side}
    return place(needs, steps, sizes, workers, replicas), steps


# Some directions among five languages, with unequal shares.
uneven = st.lists(
    st.tuples(st.sampled_from(all_pairs(5)), st.floats(0.1, 10)),
    min_size=1,
    unique_by=lambda x: x[0],
).map(lambda items: [task(*t.direction, share) for t, share in items])
kinds = st.sampled_from(["rounds", "sequential", "all"])


@pytest.mark.parametrize("count", range(2, 9))
def test_rounds_use_each_half_once_and_cover_every_pair(count):
    schedule = schedule_of(all_pairs(count))
    steps = [[m.task for m in schedule.microbatches(s)] for s in range(count - 1)]
    for tasks in steps:
        assert (
            len({t.source for t in tasks}) == len({t.target for t in tasks}) == len(tasks) == count
        )
    assert {t for tasks in steps for t in tasks} == set(all_pairs(count))


def test_sequential_trains_one_direction_an_update():
    schedule = schedule_of(all_pairs(3), schedule="sequential", accumulate=2)
    steps = [schedule.microbatches(step) for step in range(6)]
    assert all(first.task == second.task for first, second in steps)
    assert {first.task for first, _ in steps} == set(all_pairs(3))


def test_all_has_every_direction_and_weighs_losses_by_share():
    batches = schedule_of([task("a", "b", 3), task("b", "a", 1)], schedule="all").microbatches(7)
    assert [(m.task.name, m.number, m.weight) for m in batches] == [
        ("a-b", 7, 1.5),
        ("b-a", 7, 0.5),
    ]


@given(st.lists(st.floats(0.05, 20), min_size=1, max_size=8))
def test_turns_follow_the_weights(weights):
    cycle, length = Cycle(weights), 2000
    counts = Counter(cycle.at(position)[0] for position in range(length))
    assert cycle.turns_before(length) == [counts[i] for i in range(len(weights))]
    for i, weight in enumerate(weights):
        assert counts[i] == pytest.approx(length * weight / sum(weights), rel=0.07, abs=3)


@given(uneven, kinds, st.integers(1, 3))
def test_no_batch_is_skipped_or_repeated_across_phases(tasks, kind, accumulate):
    two = Task("x", "y", "supervised", 1.0, (("first", 3.0), ("second", 1.0)))
    later = (*tasks, two, task("a", "a", kind="denoise"))
    phases = [Phase("main", 0, (*tasks, two)), Phase("pivot", 13, later)]
    schedule = Schedule(phases, TrainSettings(steps=40, schedule=kind, accumulate=accumulate))
    numbers = {}
    for step in range(40):
        for micro in schedule.microbatches(step):
            numbers.setdefault(micro.corpus, []).append(micro.number)
    assert all(seen == list(range(len(seen))) for seen in numbers.values())
    assert +schedule.batches() == {corpus: len(seen) for corpus, seen in numbers.items()}


@given(uneven, kinds, st.integers(1, 20))
def test_each_tasks_first_step_is_known(tasks, kind, steps):
    later = (*tasks, task("a", "a", 0.3, "denoise"))
    phases = [Phase("main", 0, tuple(tasks)), Phase("pivot", 3, later)]
    schedule = Schedule(phases, TrainSettings(steps=steps, schedule=kind))
    seen = {one: step for step in reversed(range(steps)) for one in schedule.tasks_in(step)}
    assert dict(reversed(list(schedule.first_steps()))) == seen


def test_a_bridge_leaves_the_parallel_batches_alone():
    plain = schedule_of(all_pairs(3))
    bridged = schedule_of(all_pairs(3) + [task(c, c, kind="denoise") for c in "abc"])
    for step in range(10):
        assert bridged.microbatches(step)[:3] == plain.microbatches(step)
        assert {m.task.kind for m in bridged.microbatches(step)[3:]} == {"denoise"}


def test_temperature_flattens_and_weights_multiply():
    assert sampling_shares({"a": 100}, {"a": 1}, 2) == {"a": 10}
    assert sampling_shares({"a": 75, "b": 25}, {"a": 1, "b": 4}, 1) == {"a": 75, "b": 100}


def test_learning_rates():
    linear = TrainSettings(steps=100, warmup=10, learning_rate=1)
    assert [learning_rate(linear, s) for s in (0, 9, 50, 75, 99)] == [0.1, 1, 1, 0.5, 0.02]
    root = TrainSettings(warmup=100, learning_rate=1, decay="inverse_sqrt")
    assert [learning_rate(root, s) for s in (49, 99, 399)] == [0.5, 1, 0.5]


@given(uneven, kinds, st.integers(1, 9), st.booleans(), st.integers(1, 3))
def test_any_placement_can_run_its_steps(tasks, kind, workers, replicas, accumulate):
    placement, steps = placed(
        schedule_of(tasks, schedule=kind, accumulate=accumulate), workers, replicas
    )
    for owners in placement.owners.values():
        assert 1 <= len(owners) == len(set(owners)) <= (workers if replicas else 1)
        assert set(owners) <= set(range(workers))
    for needs in steps[:8]:
        routes = placement.route(needs)
        all_waves = waves(needs, routes)
        order = [index for wave in all_waves for index in wave]
        assert sorted(order) == list(range(len(needs)))
        for side in (0, 1):
            uses = {}
            for index in order:
                assert all(routes[index][side] in placement.owners[m] for m in needs[index][side])
                uses.setdefault((routes[index][side], needs[index][side]), []).append(index)
            assert all(indices == sorted(indices) for indices in uses.values())
            for wave in all_waves:
                assert max(Counter(routes[index][side] for index in wave).values()) <= 2


@given(uneven, kinds, st.integers(1, 9), st.booleans(), st.integers(1, 5), st.integers(1, 6))
def test_packs_hold_each_micro_batch_once(tasks, kind, workers, replicas, accumulate, most):
    schedule = schedule_of(tasks, schedule=kind, accumulate=accumulate)
    placement, steps = placed(schedule, workers, replicas)
    alone = Placement(1, dict.fromkeys(placement.owners, (0,)))
    for step, needs in enumerate(steps[:4]):
        own = [micro.task for micro in schedule.microbatches(step)]
        packs = make_packs(own, needs, placement, most)
        assert sorted(m for pack in packs for m in pack.members) == list(range(len(own)))
        for pack in packs:
            assert len(pack.members) <= most
            assert {own[member] for member in pack.members} == {pack.task}
            for worker, modules in zip(pack.route, needs[pack.members[0]], strict=True):
                assert all(worker in placement.owners[name] for name in modules)
        routes = [pack.route for pack in packs for _ in pack.members]
        assert duration(routes) == duration(placement.route(needs))
        if not replicas:
            assert [p.members for p in packs] == [
                p.members for p in make_packs(own, needs, alone, most)
            ]


def test_replicas_take_whole_directions_where_they_can():
    tasks = [task("a", target) for target in "bcde" for _ in range(8)]
    needs = [(("encoder",), ("decoder",))] * len(tasks)
    everywhere = Placement(4, dict.fromkeys(["encoder", "decoder"], (0, 1, 2, 3)))
    packs = make_packs(tasks, needs, everywhere, 8)
    assert [(len(pack.members), pack.route) for pack in packs] == [(8, (w, w)) for w in range(4)]
    shares = make_packs(tasks[:8], needs[:8], everywhere, 8)
    assert [(len(pack.members), pack.route) for pack in shares] == [(2, (w, w)) for w in range(4)]


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_even_data_needs_no_replicas(workers):
    placement, steps = placed(schedule_of(all_pairs(8)), workers)
    assert {len(owners) for owners in placement.owners.values()} == {1}
    assert {duration(placement.route(needs)) for needs in steps} == {3 * 8 // workers}


def test_only_the_hub_is_replicated():
    star = [task(*pair) for code in "bcdefgh" for pair in (("a", code), (code, "a"))]
    placement, steps = placed(schedule_of(star), 4)
    assert len(placement.owners["enc/a"]) > 1
    assert all(len(placement.owners[f"enc/{code}"]) == 1 for code in "bcdefgh")
    single, _ = placed(schedule_of(star), 4, replicas=False)
    assert sum(duration(placement.route(n)) for n in steps) < sum(
        duration(single.route(n)) for n in steps
    )


def test_islands():
    def stranded(trained, languages):
        wanted = {(s, t): (f"enc/{s}", f"dec/{t}") for s, t in permutations(languages, 2)}
        return find_islands([(f"enc/{s}", f"dec/{t}") for s, t in trained], wanted).stranded

    assert stranded(["ed", "de", "ef", "fe"], "edf") == [("d", "f"), ("f", "d")]
    assert stranded(["ed", "de", "ef", "fe", "ee"], "edf") == []
    assert stranded(["ed", "de"], "ed") == []


@given(uneven, st.lists(st.sampled_from("xyz"), min_size=2, max_size=9), st.integers(1, 4))
def test_replicas_lie_on_as_few_nodes_as_they_fit(tasks, nodes, accumulate):
    steps = [needs_of(schedule_of(tasks, accumulate=accumulate), step) for step in range(20)]
    needs = [need for step in steps for need in step]
    sizes = {module: 1 for need in needs for side in need for module in side}
    rooms = sorted(Counter(nodes).values(), reverse=True)
    for owners in place(needs, steps, sizes, len(nodes), True, nodes).owners.values():
        used = len({nodes[owner] for owner in owners})
        assert sum(rooms[: used - 1]) < len(owners) == len(set(owners))


def placed_in_groups(schedule, group_of, workers, replicas=True):
    """Place a model whose halves have an embedding, their group's layer and a common one."""

    def half(side, code):
        return f"emb/{code}", f"{side}/group/{group_of[code]}", f"{side}/all"

    steps = [
        [(half("enc", m.task.source), half("dec", m.task.target)) for m in schedule.microbatches(s)]
        for s in range(60)
    ]
    needs = [need for step in steps for need in step]
    sharing = {m: m.split("/")[1] for need in needs for side in need for m in side[1:]}
    sizes = {module: 1 for need in needs for side in need for module in side}
    return place(needs, steps, sizes, workers, replicas, sharing=sharing), steps


@given(uneven, kinds, st.integers(1, 6), st.lists(st.integers(0, 2), min_size=5), st.booleans())
def test_a_half_runs_where_all_its_shared_layers_are(tasks, kind, workers, groups, replicas):
    group_of = dict(zip("abcde", groups, strict=False))
    placement, steps = placed_in_groups(
        schedule_of(tasks, schedule=kind), group_of, workers, replicas
    )
    assert replicas or {len(owners) for owners in placement.owners.values()} == {1}
    for needs in steps:
        for need, route in zip(needs, placement.route(needs), strict=True):
            for side, worker in zip(need, route, strict=True):
                assert all(worker in placement.owners[module] for module in side)


@pytest.mark.parametrize(("workers", "copies"), [(2, 1), (4, 2), (8, 4)])
def test_a_group_stays_together_as_far_as_the_balance_allows(workers, copies):
    group_of = dict(zip("abcdefgh", "xyxyxyxy", strict=True))
    placement, steps = placed_in_groups(schedule_of(all_pairs(8)), group_of, workers)
    owners = placement.owners
    assert len(owners["enc/group/x"]) == len(owners["dec/group/y"]) == copies
    assert (len(owners["emb/a"]), len(owners["enc/all"])) == (1, workers)
    assert {duration(placement.route(needs)) for needs in steps} == {3 * 8 // workers}


def test_families_around_a_hub_stay_whole():
    codes = "abcdefghijklmnop"
    tasks = [task(*pair) for code in codes for pair in ((code, "0"), ("0", code))]
    group_of = {"0": "hub"} | {code: number // 4 for number, code in enumerate(codes)}
    owners = placed_in_groups(schedule_of(tasks), group_of, 4)[0].owners
    assert [len(owners[f"enc/group/{number}"]) for number in range(4)] == [1] * 4
