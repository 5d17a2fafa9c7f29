"""A branch that makes more items of each sample does not change how often the others run."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow.batches import MultiAgentReplayBuffer
from rollflow.dataflow import LocalIterator, from_range
from rollflow.execution import (
    Concurrently,
    ParallelRollouts,
    Replay,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    TrainingIntensity,
    TrainOneStep,
)
from rollflow.testing import stand_in_workers


def hindsight(batch):
    return [batch.copy() for _ in range(5)]


def yield_hindsight(batches):
    for batch in batches:
        yield from hindsight(batch)


def drop_every_fifth(batches):
    keep = itertools.cycle([True] * 4 + [False])
    return batches.filter(lambda _: next(keep))


def one_of_two_duplicates(batches):
    kept, other = batches.duplicate(2)
    other.close()
    return kept


def on_the_workers(workers):
    return ParallelRollouts(workers, mode="raw").combine(hindsight)


SAMPLING = {
    "plain": ParallelRollouts,
    "combine": lambda w: ParallelRollouts(w).combine(hindsight),
    "flatten": lambda w: ParallelRollouts(w).for_each(hindsight).flatten(),
    "transform": lambda w: ParallelRollouts(w).transform(yield_hindsight),
    "twice": lambda w: ParallelRollouts(w).combine(hindsight).combine(hindsight),
    "timeslices": lambda w: ParallelRollouts(w).combine(lambda batch: batch.timeslices(2)),
    "filtered": lambda w: drop_every_fifth(ParallelRollouts(w).combine(hindsight)),
    "shuffled": lambda w: ParallelRollouts(w).combine(hindsight).shuffle(3, seed=0),
    "duplicated": lambda w: one_of_two_duplicates(ParallelRollouts(w).combine(hindsight)),
    "nested": lambda w: Concurrently([ParallelRollouts(w).combine(hindsight)]),
    "gather_sync": lambda w: on_the_workers(w).gather_sync(),
    "gather_async": lambda w: on_the_workers(w).gather_async(),
    "batch_across_shards": lambda w: on_the_workers(w).batch_across_shards().flatten(),
}


def replaying_plan(sampling, ratio, weights):
    """Fragments have 6 steps, and replayed batches 4."""
    workers, intensity = stand_in_workers(), TrainingIntensity(ratio)
    buffer = MultiAgentReplayBuffer(learning_starts=0, replay_batch_size=4, seed=0)
    storing = intensity.sampled(SAMPLING[sampling](workers)).for_each(
        StoreToReplayBuffer(local_buffer=buffer)
    )
    learning = intensity.replayed(Replay(local_buffer=buffer)).for_each(TrainOneStep(workers))
    both = Concurrently([storing, learning], output_indexes=[1], round_robin_weights=weights)
    return StandardMetricsReporting(both, workers, {"timesteps_per_iteration": 300})


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize(
    ("ratio", "weights", "expected"), [(None, [1, 3], 150), (None, [2, 1], 25), (2, [1, "*"], 150)]
)
def test_updates_follow_the_steps_sampled(sampling, ratio, weights, expected):
    info = next(replaying_plan(sampling, ratio, weights))["info"]
    assert info["num_steps_sampled"] in (300, 306)
    # The result comes with the first update of the last turn, and a filter ends a turn late.
    assert expected - 6 <= info["num_batches_trained"] <= expected + 3
    assert info["num_steps_trained"] == 4 * info["num_batches_trained"]


def test_a_turn_covers_all_that_one_item_of_the_source_gives():
    letters = LocalIterator(["abc", "d", "", "ef", "g"]).combine(list)
    assert "".join(Concurrently([letters, LocalIterator("WXYZ")])) == "abcWdXefYgZ"


def test_operators_on_ray_actors_do_not_change_the_turns(ray_cluster):
    numbers = from_range(4, num_shards=1).combine(lambda x: [x] * 3).gather_sync()
    joined = Concurrently([numbers, LocalIterator("WXYZ")])
    assert "".join(map(str, joined)) == "0W001X112Y223Z33"


def test_a_transform_that_outlasts_its_input_leaves_the_others_their_turns():
    endless = LocalIterator("ab").transform(itertools.cycle)
    assert "".join(Concurrently([endless, LocalIterator("WXYZ")]).take(8)) == "aWbXaYbZ"


rounds = st.lists(st.lists(st.booleans(), max_size=4), max_size=12)


def split_and_filtered(rounds, weight):
    """Each round is a list that says which of its items the filter keeps."""
    items = [[(number, kept) for kept in one] for number, one in enumerate(rounds)]
    branch = LocalIterator(items).flatten().filter(lambda item: item[1])
    return Concurrently([branch, LocalIterator(["other"] * 30)], round_robin_weights=[weight, 1])


@given(rounds, st.integers(1, 3))
def test_a_branch_is_never_over_one_round_from_its_share(rounds, weight):
    begun, turns, total = set(), 0, sum(map(any, rounds))
    for item in split_and_filtered(rounds, weight):
        if item != "other":
            begun.add(item[0])
        elif len(begun) < total:
            turns += 1
            assert len(begun) - weight * turns in (0, 1)
    assert len(begun) == total


@given(rounds, st.integers(1, 3), st.integers(0, 30))
def test_the_turns_resume_exactly(rounds, weight, taken):
    first, second = split_and_filtered(rounds, weight), split_and_filtered(rounds, weight)
    first.take(taken)
    assert second.set_state(first.get_state()) == []
    assert list(second) == list(first)


def test_items_that_the_release_saved_in_a_backlog_count_one_each():
    def plan():
        return Concurrently(LocalIterator("abc").duplicate(2), round_robin_weights=[2, 1])

    state = plan().get_state()
    state["stages"] |= {
        "source(str)": 2,
        "branch 1": [("a", None), ("b", None)],
        "Concurrently(round_robin)": {"turn": 1, "taken": 0},
    }
    restored = plan()
    assert restored.set_state(state) == []
    assert "".join(restored) == "acbc"


def test_a_transform_that_yields_for_ever_from_one_item_starves_no_other_branch():
    endless = LocalIterator("ab").transform(lambda items: itertools.repeat(next(items)))
    assert "".join(Concurrently([endless, LocalIterator("WXYZ")]).take(1010)).endswith("Zaaa")
