import numpy as np
import pytest

from rollflow import ConfigError
from rollflow.batches import MultiAgentReplayBuffer
from rollflow.dataflow import LocalIterator
from rollflow.dataflow.waiting import PlanStalledError
from rollflow.execution import (
    Concurrently,
    DecayRates,
    MixInReplay,
    ParallelRollouts,
    Replay,
    ReplayActor,
    SimpleReplayBuffer,
    StoreToReplayBuffer,
    SyncWeights,
    TrainingIntensity,
    TrainOneStep,
    UpdatePriorities,
)
from rollflow.testing import make_batch, stand_in_workers

P = "default_policy"


def test_storing_passes_batches_on_and_replay_gives_none_before_learning_starts():
    buffer = MultiAgentReplayBuffer(learning_starts=12, replay_batch_size=5)
    storing = ParallelRollouts(stand_in_workers()).for_each(
        StoreToReplayBuffer(local_buffer=buffer)
    )
    plan = Concurrently([storing, Replay(local_buffer=buffer)])
    assert [batch.count for batch in plan.take(5)] == [6, 6, 5, 6, 5]


def test_replay_that_nothing_fills_says_so_instead_of_hanging():
    with pytest.raises(PlanStalledError, match="learning_starts"):
        next(Replay(local_buffer=MultiAgentReplayBuffer()))


@pytest.mark.parametrize("make", [StoreToReplayBuffer, Replay, UpdatePriorities])
def test_a_buffer_or_actors_must_be_given(make):
    with pytest.raises(ConfigError, match="either local_buffer or actors"):
        make()


@pytest.mark.parametrize("replays", [False, True])
def test_the_buffer_is_in_the_plans_state_once(replays):
    def plan_and_buffer():
        buffer = MultiAgentReplayBuffer(learning_starts=0)
        store = LocalIterator([make_batch(7)] * 3).for_each(
            StoreToReplayBuffer(local_buffer=buffer)
        )
        return Concurrently([store, *[Replay(local_buffer=buffer) for _ in range(replays)]]), buffer

    (plan, _), (other, buffer) = plan_and_buffer(), plan_and_buffer()
    next(plan)
    assert other.set_state(plan.get_state()) == []
    assert len(buffer) == 7
    assert repr(plan.get_state()).count("open_ends") == 1


@pytest.mark.parametrize(("mode", "turns"), [("round_robin", [1, "*"]), ("async", None)])
@pytest.mark.parametrize("ratio", [0.1, 1, 2.5, 40])
def test_training_intensity_holds_from_the_first_replay_on(mode, turns, ratio):
    buffer = MultiAgentReplayBuffer(learning_starts=60, replay_batch_size=8)
    intensity = TrainingIntensity(ratio)
    sampled = intensity.sampled(ParallelRollouts(stand_in_workers()))
    storing = sampled.for_each(StoreToReplayBuffer(local_buffer=buffer))
    branches = [storing, intensity.replayed(Replay(local_buffer=buffer))]
    plan = Concurrently(branches, mode=mode, output_indexes=[1], round_robin_weights=turns)
    for replayed in range(8, 800, 8):
        next(plan)
        earned = ratio * (buffer.stats()["rows_added"] - 54)
        assert -8 < earned - replayed <= ratio * 6


def test_mix_in_replay_keeps_its_proportion_and_replays_only_the_latest():
    mix = MixInReplay(num_slots=2, replay_proportion=0.7)
    results = [mix(make_batch(rewards=[n])) for n in range(100)]
    assert sum(map(len, results)) == 170
    for n, (new, *old) in enumerate(results):
        assert new["rewards"][0] == n
        assert all(batch["rewards"][0] in (n - 1, n) for batch in old)
    assert SimpleReplayBuffer(3).replay() is None
    with pytest.raises(ConfigError, match="num_slots"):
        MixInReplay(0, 1.0)


def test_sync_weights_sends_once_for_many_updates():
    workers = stand_in_workers(1)
    rollouts = ParallelRollouts(workers).for_each(SyncWeights(workers))
    remote, train = (
        workers.remote_workers()[0].get_policy(),
        TrainOneStep(workers, sync_weights=False),
    )
    for _ in range(3):
        train(make_batch())
    assert remote.w == 0
    next(rollouts)
    assert remote.w == 3


def test_after_1000_steps_the_rate_is_0_9025_of_what_it_was():
    workers = stand_in_workers()
    decay, hyper = DecayRates(workers, 0.95, 500), workers.local_worker().get_policy().hyper
    rates = [(decay(), hyper.value("lr") / 1e-3)[1] for _ in range(1000)]
    assert [rates[n] for n in (498, 499, 998, 999)] == pytest.approx([1, 0.95, 0.95, 0.9025])


def test_a_policy_without_td_errors_cannot_have_priorities():
    update = UpdatePriorities(local_buffer=MultiAgentReplayBuffer())
    with pytest.raises(ConfigError, match="no 'td_error'"):
        update((make_batch(), {P: {}}))


def test_shards_take_turns_and_each_gets_its_own_priorities(ray_cluster):
    import ray

    with pytest.raises(ConfigError, match="capacity"):
        ReplayActor.remote(capacity=0)
    actors = [ReplayActor.remote(2, 4, 100, 16, 1.0) for _ in range(2)]
    store, replay = StoreToReplayBuffer(actors=actors), Replay(actors=actors, num_async=1)
    storing = LocalIterator([make_batch(rewards=[n, n + 1.0]) for n in (10, 20)]).for_each(store)
    update = UpdatePriorities(actors=actors)
    seen = set()
    for batch in Concurrently([storing, replay], mode="async", output_indexes=[1]):
        update((batch, {P: {"td_error": batch[P]["rewards"]}}))
        if len(seen := seen | set(batch[P]["rewards"])) == 4:
            break
    update._calls.finish()
    states = ray.get([actor.get_state.remote() for actor in actors])
    for rows, chooser in (state["policies"][P] for state in states):
        np.testing.assert_allclose(chooser["priorities"], rows["columns"]["rewards"], rtol=1e-5)
    store(make_batch(extra=[1]))
    with pytest.raises(ValueError, match="extra"):
        store.get_state()
