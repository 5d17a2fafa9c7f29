import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.dataflow import (
    LocalIterator,
    NotReady,
    PlanStalledError,
    SharedMetrics,
    Timer,
    metrics_context,
)
from rollflow.execution import get_shared_metrics

get_metrics = get_shared_metrics


def stuttering(items):
    """None stands for a moment at which the source has nothing."""
    return LocalIterator(NotReady() if item is None else item for item in items)


class Concatenator:
    def __call__(self, item):
        return item


def running_sum(items):
    yield from itertools.accumulate(items)


def in_threes(items):
    return [items[i : i + 3] for i in range(0, len(items), 3)]


STEPS = {
    "for_each": (lambda it: it.for_each(lambda x: x + 1), lambda xs: [x + 1 for x in xs]),
    "filter": (lambda it: it.filter(lambda x: x % 3), lambda xs: [x for x in xs if x % 3]),
    "combine": (
        lambda it: it.combine(lambda x: [x] * (x % 3)),
        lambda xs: [x for x in xs for _ in range(x % 3)],
    ),
    "batch": (lambda it: it.batch(3).for_each(sum), lambda xs: list(map(sum, in_threes(xs)))),
    "flatten": (lambda it: it.batch(2).flatten(), list),
    "transform": (lambda it: it.transform(running_sum), lambda xs: list(running_sum(xs))),
    "scope": (lambda it: it.scope("part"), list),
}
streams = st.lists(st.none() | st.integers(0, 50), max_size=20)


def real(items):
    return [item for item in items if item is not None]


@given(streams, st.lists(st.sampled_from(sorted(STEPS)), max_size=6))
def test_any_chain_equals_the_same_steps_on_a_list(items, names):
    iterator, expected = stuttering(items), real(items)
    for name in names:
        iterator, expected = STEPS[name][0](iterator), STEPS[name][1](expected)
    assert list(iterator) == expected


@given(st.lists(streams, min_size=1, max_size=4), st.booleans())
def test_a_union_keeps_every_item_and_each_branchs_order(branches, deterministic):
    first, *others = [stuttering(b).for_each(lambda x, i=i: (i, x)) for i, b in enumerate(branches)]
    joined = list(first.union(*others, deterministic=deterministic))
    for index, branch in enumerate(branches):
        assert [item for source, item in joined if source == index] == real(branch)


@given(streams, st.integers(1, 5), st.integers(1, 3), st.integers(1, 4))
def test_rejoined_duplicates_get_everything_within_their_bound(items, weight, max_lag, size):
    fast, slow = stuttering(items).duplicate(2, max_lag=max_lag)
    backlogs = []
    watched = fast.for_each(lambda x: backlogs.append(len(slow.stage.backlog)) or x)
    joined = list(
        watched.union(slow.batch(size), deterministic=True, round_robin_weights=[weight, 1])
    )
    assert [x for x in joined if isinstance(x, int)] == real(items)
    assert [x for part in joined if isinstance(part, list) for x in part] == real(items)
    assert max(backlogs, default=0) <= max_lag


@given(streams, st.integers(1, 8), st.integers(0, 99))
def test_shuffle_is_a_permutation_fixed_by_its_seed(items, size, seed):
    shuffled = list(stuttering(items).shuffle(size, seed))
    assert sorted(shuffled) == sorted(real(items))
    assert shuffled == list(LocalIterator(real(items)).shuffle(size, seed))


def test_shuffle_changes_the_order():
    assert list(LocalIterator(range(50)).shuffle(10, seed=0)) != list(range(50))


def test_nothing_is_pulled_early_and_a_second_take_goes_on():
    source = iter(range(10))
    iterator = LocalIterator(lambda timeout: source).for_each(str)
    assert (iterator.take(2), iterator.take(0), iterator.take(1)) == (["0", "1"], [], ["2"])
    assert next(source) == 3


def test_show_prints(capsys):
    LocalIterator("abc").show(2)
    assert capsys.readouterr().out == "a\nb\n"


def test_an_item_that_an_operator_refuses_is_offered_again():
    answers = iter([NotReady(), NotReady(), "first", "second"])
    offered = []
    iterator = LocalIterator("ab").for_each(lambda x: offered.append(x) or next(answers))
    assert list(iterator) == ["first", "second"]
    assert offered == ["a", "a", "a", "b"]


def test_a_waiting_transform_lets_other_branches_run():
    waiting = stuttering([None, None, None, 5]).transform(running_sum)
    assert list(waiting.union(LocalIterator("ab"))) == ["a", "b", 5]


def test_a_transform_can_hand_on_anything():
    items = [(), (1,), None, [], {}]
    assert list(LocalIterator(items).transform(iter)) == items


def test_fetch_start_comes_once_before_each_input():
    events = []

    class Operator:
        def _on_fetch_start(self):
            events.append("start")

        def __call__(self, item):
            events.append(item)

    stuttering([None, None, 1, None, 2]).for_each(Operator()).take(2)
    assert events == ["start", 1, "start", 2]


def test_a_branch_that_nobody_pulls_stalls_the_other_by_name():
    ahead, _ = LocalIterator(itertools.count()).duplicate(2, max_lag=3)
    assert ahead.take(3) == [0, 1, 2]
    with pytest.raises(PlanStalledError, match="branch 0 .*test_local.py.* awaits branch 1"):
        next(ahead)


def test_a_closed_branch_holds_nobody_back_and_the_last_closes_the_source():
    source = (x for x in itertools.count())
    first, second = LocalIterator(source).duplicate(2, max_lag=1)
    second.close()
    assert first.take(5) == [0, 1, 2, 3, 4]
    first.close()
    assert list(source) == list(first) == []


def test_an_error_keeps_its_type_and_names_its_stage_once():
    def invert(x):
        return 1 / x

    iterator = LocalIterator([0, 1]).for_each(invert).batch(1)
    with pytest.raises(ZeroDivisionError) as caught:
        next(iterator)
    [note] = caught.value.__notes__
    assert f"for_each(invert), built at {__file__}:" in note
    assert next(iterator) == [1.0]


def test_stop_iteration_from_an_operator_is_not_the_end_of_the_plan():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(LocalIterator([1]).for_each(lambda _: next(iter(()))))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda it: it.for_each(3), TypeError, "for_each wants a function"),
        (lambda it: it.for_each(Concatenator), TypeError, r"instance: Concatenator\(...\)"),
        (lambda it: it.batch(0), ConfigError, "at least 1"),
        (lambda it: it.union([1]), TypeError, "joins LocalIterators"),
        (lambda it: it.combine(lambda x: {"a": x}).take(1), TypeError, "wants a list.*dict"),
        (lambda it: it.zip_with_source_actor().take(1), ValueError, "no single actor"),
        (lambda it: LocalIterator(3), TypeError, "iterable"),
    ],
)
def test_misuse_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build(LocalIterator([1]))


def count(item):
    get_metrics().counters["items"] += 1
    return item


def test_the_graph_records_names_inputs_and_items():
    iterator = LocalIterator(range(6), name="numbers").for_each(count).batch(3)
    list(iterator)
    stages = iterator.stage.upstream()
    assert [(s.name, s.items) for s in stages] == [
        ("numbers", 6),
        ("for_each(count)", 6),
        ("batch(3)", 2),
    ]
    assert all(stage.own_s > 0 and stage.site.file == __file__ for stage in stages)


def test_a_plan_pulled_inside_another_keeps_its_own_metrics():
    inner = LocalIterator(range(9)).for_each(count)
    outer = LocalIterator(range(2)).for_each(lambda _: inner.take(3)).for_each(count)
    with metrics_context() as around:
        list(outer)
        assert get_metrics() is around
    assert [it.shared_metrics.get().counters["items"] for it in (inner, outer)] == [6, 2]
    assert not around.counters


def test_plans_on_two_threads_never_see_each_others_metrics():
    in_step = threading.Barrier(2, timeout=10)
    plans = [
        LocalIterator(range(50)).for_each(lambda _: in_step.wait()).for_each(count) for _ in "ab"
    ]
    threads = [threading.Thread(target=list, args=(plan,)) for plan in plans]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [plan.shared_metrics.get().counters["items"] for plan in plans] == [50, 50]


def test_a_union_shares_metrics_and_keeps_what_was_recorded():
    shared = SharedMetrics()
    shared.get().counters["items"] = 10
    second = LocalIterator("ab", shared).for_each(count)
    joined = LocalIterator("c").for_each(count).union(second)
    list(joined)
    assert joined.shared_metrics.get() is shared.get()
    assert shared.get().counters["items"] == 13


def test_a_stage_shared_by_two_scopes_counts_once_in_each():
    def note(item):
        get_metrics().counters["seen"] += 1

    left, right = LocalIterator(range(4)).for_each(count).duplicate(2)
    plan = left.for_each(note).scope("left").union(right.filter(bool).for_each(note).scope("right"))
    list(plan)
    metrics = plan.shared_metrics.get()
    assert dict(metrics.counters) == {"items": 4, "seen": 7}
    assert dict(metrics.scopes["left"].counters) == {"items": 4, "seen": 4}
    assert dict(metrics.scopes["right"].counters) == {"items": 4, "seen": 3}


def test_a_timer_gives_means_over_its_last_uses():
    timer = Timer()
    assert timer.mean == timer.mean_throughput == 0
    for seconds in [100] + [2] * 10:
        timer.push(seconds)
        timer.push_units_processed(8)
    assert (timer.mean, timer.mean_throughput) == (2, 4)
