import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollflow.dataflow import LocalIterator, from_range
from rollflow.execution import ParallelRollouts, get_shared_metrics
from rollflow.testing import stand_in_workers


class Total:
    def __init__(self, key=None):
        self.total = 0
        if key:
            self.state_key = key

    def __call__(self, item):
        self.total += item
        get_shared_metrics().counters["added"] += 1
        return self.total

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


def tangled():
    left, right = LocalIterator(range(60)).combine(lambda x: [x] * (x % 3)).duplicate(2)
    left = left.shuffle(5, seed=1).for_each(Total()).scope("left")
    right = right.batch(4).flatten().for_each(Total())
    return left.union(right, deterministic=True, round_robin_weights=[3, 2])


@given(st.integers(0, 130))
def test_a_plan_goes_on_exactly_from_any_point(taken):
    first, second = tangled(), tangled()
    first.take(taken)
    assert second.set_state(first.get_state()) == []
    assert list(second) == list(first)
    assert second.get_state()["metrics"] == first.get_state()["metrics"]


def test_operators_on_actors_are_saved_too(ray_cluster):
    def plan():
        class Sum:
            total = 0

            def __call__(self, item):
                self.total += item
                return self.total

            def get_state(self):
                return self.total

            def set_state(self, state):
                self.total = state

        return from_range(10).for_each(Sum()).gather_sync()

    first, second = plan(), plan()
    first.take(5)
    assert second.set_state(first.get_state()) == []
    assert list(second) == [18, 6, 26, 10, 35]


def test_after_an_edit_each_stage_finds_its_own_state_or_says_so():
    old = LocalIterator([1, 2, 3]).for_each(Total("a")).for_each(Total("gone"))
    old.take(2)
    new = LocalIterator([1, 2, 3]).for_each(Total("new")).filter(bool).for_each(Total("a"))
    fresh, left_out = new.set_state(old.get_state())
    assert "no state for new" in fresh and "no stage gone" in left_out
    assert list(new) == [3 + 3]


def test_what_cannot_be_saved_is_named():
    class Forgetful:
        def __init__(self):
            self.steps = (step for step in range(9))

        def __call__(self, item):
            return next(self.steps)

    plan = LocalIterator(x for x in "abc").transform(iter).for_each(Forgetful())
    plan.take(1)
    source, transform, forgetful = plan.get_state()["unsaved"]
    assert "generator" in source and "transform(iter)" in transform
    assert "has no get_state and set_state for its self.steps" in forgetful


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (lambda: {"n": 0}, lambda counts: counts.update(n=counts["n"] + 1) or counts),
        (lambda: torch.nn.Sequential(torch.nn.Linear(1, 1)), lambda net: net[0].bias.data.add_(1)),
    ],
)
def test_state_of_any_kind_is_saved_on_shards_too(make, change):
    class Keeper:
        def __init__(self):
            self.kept = make()

        def __call__(self, item):
            return repr(change(self.kept))

    first, second = (
        ParallelRollouts(stand_in_workers(), mode="raw").for_each(Keeper()).gather_sync()
        for _ in range(2)
    )
    first.take(1)
    assert second.set_state(first.get_state()) == []
    assert next(second) == next(first)


def test_the_operator_behind_a_partial_is_saved():
    first, second = (LocalIterator([1, 2]).for_each(functools.partial(Total())) for _ in "ab")
    first.take(1)
    second.set_state(first.get_state())
    assert list(second) == [3]
