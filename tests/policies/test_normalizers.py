import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.envs import CountingEnv
from rollflow.execution import TrainOneStep
from rollflow.models.normalizers import Moments
from rollflow.workers import WorkerSet
from tests.helpers import ZeroPolicy, assert_same, make_worker


def test_merging_two_samples():
    assert Moments.of(np.array([1, 3])).merged(Moments.of(np.array([5, 7]))) == (4, 4, 5)


@given(st.lists(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=9), min_size=1, max_size=6))
def test_merging_any_parts_gives_the_moments_of_the_whole(parts):
    merged = Moments.none(())
    for part in parts:
        merged = merged.merged(Moments.of(np.array(part)))
    np.testing.assert_allclose(merged, Moments.of(np.concatenate(parts)), atol=1e-6)


def test_every_workers_observations_are_merged_once_and_sent_back():
    local, *remotes = (make_worker(seed=s, observation_filter="MeanStdFilter") for s in range(3))
    workers, seen = WorkerSet.from_existing(local, remotes), []
    for _ in range(2):
        seen += [worker.sample()["obs"] for worker in remotes]
        workers.sync_weights()
    workers.sync_weights()
    weights = local.get_policy().get_weights()
    assert weights["normalizer.obs.rows"] == 256
    np.testing.assert_allclose(weights["normalizer.obs.mean"], np.vstack(seen).mean(0), atol=1e-6)
    np.testing.assert_allclose(weights["normalizer.obs.var"], np.vstack(seen).var(0), rtol=1e-4)
    assert_same(remotes[1].get_weights(), local.get_weights())


def test_a_batch_is_learned_from_as_it_was_sampled():
    def huge(_):
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda obs: 1000 * obs + 50, None)

    worker = make_worker(huge, observation_filter="MeanStdFilter", lr=0.05)
    for _ in range(3):
        batch = worker.sample()
        assert abs(worker.learn_on_batch(batch)["default_policy"]["learner_stats"]["kl"]) < 1e-6
        WorkerSet.from_existing(worker).sync_weights()
    assert np.abs(batch["obs"]).max() > 100
    assert 0.3 < worker.get_policy().normalizers.normalize(batch["obs"]).std() < 3


def test_rewards_are_divided_by_the_spread_of_the_running_return():
    def ones(_):
        return gymnasium.wrappers.TransformReward(CountingEnv({"length": 2}), lambda _: 1)

    worker = make_worker(ones, length=3, num_envs=1, gamma=0.5, normalize_rewards=True)
    worker.sample()
    WorkerSet.from_existing(worker).sync_weights()
    assert worker.sample()["rewards"] == pytest.approx([1 / np.std([1, 1.5, 1.75])] * 3)
    assert [episode.reward for episode in worker.take_episodes().latest] == [2, 2, 2]


@pytest.mark.parametrize(
    ("clip", "expected"), [(True, [1, 1, 1]), (2.5, [1, 2, 2.5]), (False, [1, 2, 3])]
)
def test_clipping_changes_rewards_but_not_reported_returns(clip, expected):
    worker = make_worker(CountingEnv, ZeroPolicy, 3, 1, clip_rewards=clip)
    assert worker.sample()["rewards"].tolist() == expected
    assert worker.take_episodes().latest[0].reward == 6


@pytest.mark.parametrize("arguments", [{"env": "FrozenLake-v1"}, {"policy": ZeroPolicy}])
def test_a_filter_that_would_do_nothing_is_refused(arguments):
    with pytest.raises(ConfigError, match="observation_filter"):
        make_worker(observation_filter="MeanStdFilter", **arguments)


def test_a_worker_that_keeps_its_weights_still_merges_its_own_moments():
    worker = make_worker(observation_filter="MeanStdFilter")
    TrainOneStep(WorkerSet.from_existing(worker), sync_weights=False)(worker.sample())
    assert worker.get_policy().get_weights()["normalizer.obs.rows"] == 64
