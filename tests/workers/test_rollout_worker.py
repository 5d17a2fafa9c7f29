import gc
import tracemalloc

import numpy as np
import pytest

from rollflow import ConfigError, NonFiniteError
from rollflow.envs import CountingEnv
from rollflow.policies import PPOPolicy
from rollflow.workers import get_global_worker
from rollflow.workers.weights import PackedWeights
from tests.helpers import ZeroPolicy, assert_same, make_worker


def test_a_fragment_has_exactly_its_steps_from_one_policy_call_each():
    calls = []

    class Counted(ZeroPolicy):
        def compute_actions(self, obs, state=None, explore=True):
            calls.append(len(obs))
            return super().compute_actions(obs)[0], [], {"note": {"twice": 2 * obs}}

    batch = make_worker(policy=Counted, length=7, num_envs=3).sample()
    assert (batch.count, calls) == (21, [3] * 7)
    assert_same(batch["note"]["twice"], 2 * batch["obs"])


def test_previous_actions_carry_over_fragments_but_not_episodes():
    worker = make_worker(CountingEnv, length=2, num_envs=1, extra_columns=["prev_actions"])
    batch = worker.sample()
    for _ in range(20):
        batch = batch.concat(worker.sample())
    assert_same(batch["prev_actions"], np.roll(batch["actions"], 1) * (batch["obs"][:, 1] > 0))


def test_an_overridden_postprocess_trajectory_gets_one_at_a_time():
    class PerTrajectory(PPOPolicy):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            batch["episodes"] = [len(set(batch["eps_id"]))] * batch.count
            return super().postprocess_trajectory(batch)

    ours, theirs = (make_worker(policy=p, length=60).sample() for p in (PPOPolicy, PerTrajectory))
    assert set(theirs["episodes"]) == {1} and len(set(theirs["eps_id"])) > 2
    np.testing.assert_allclose(theirs["advantages"], ours["advantages"], atol=1e-5)


@pytest.mark.parametrize(
    ("at_step", "spoil", "column"),
    [(1, 0, "obs"), (3, 0, "obs"), (2, 1, "rewards")],
    ids=["observation", "last observation", "reward"],
)
def test_a_nan_from_an_environment_is_named_and_sampling_can_go_on(at_step, spoil, column):
    class Faulty(CountingEnv):
        def __init__(self, config):
            super().__init__()
            self.faulty = config.vector_index == 1

        def step(self, action):
            result = list(super().step(action))
            if self.faulty and self._step == at_step:
                result[spoil], self.faulty = result[spoil] * np.nan, False
            return result

    worker = make_worker(Faulty)
    with pytest.raises(
        NonFiniteError, match=rf"environment gave.*'{column}' \(worker 0, environment 1"
    ):
        worker.sample()
    assert worker.sample()["obs"][0, 1] == 0
    assert {episode.reward for episode in worker.take_episodes().latest} == {6}


def test_a_nan_from_the_policy_is_not_blamed_on_the_environment():
    worker = make_worker("Pendulum-v1")
    policy = worker.get_policy()
    policy.set_weights(policy.get_weights() | {"policy.log_std": np.array([np.nan])})
    with pytest.raises(NonFiniteError, match="The policy gave"), pytest.warns(UserWarning):
        worker.sample()


def test_one_action_for_many_observations_is_not_broadcast():
    class Single(ZeroPolicy):
        def compute_actions(self, obs, state=None, explore=True):
            return 0, [], {}

    with pytest.raises(ValueError, match=r"2 observations need \(2,\)"):
        make_worker(policy=Single).sample()


@pytest.mark.slow
def test_memory_is_flat_over_100_000_short_episodes():
    worker = make_worker(CountingEnv, ZeroPolicy, 100, 20, env_config={"length": 1})
    tracemalloc.start()
    sizes = []
    for _ in range(5):
        for _ in range(10):
            worker.sample()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[0] < 50_000
    assert worker.take_episodes().total == 100_000


def test_weights_of_any_type_travel_in_one_buffer():
    weights = {"odd": np.arange(3, dtype=np.uint8), "big": np.array(2**60 + 1), "t": np.eye(2, 3).T}
    assert_same(PackedWeights.of(weights, version=1).unpacked(), weights)


def test_a_worker_that_missed_an_update_refuses_to_sample():
    worker, other = make_worker(), make_worker(model={"fcnet_hiddens": [3]})
    worker.receive_weights(other.packed_weights())
    with pytest.raises(RuntimeError, match="could not take the weights"):
        worker.sample()
    worker.receive_weights(worker.packed_weights())
    assert worker.sample().count == 64


def test_the_small_methods():
    worker = make_worker(CountingEnv)
    assert get_global_worker() is worker
    assert worker.apply(lambda w, n: w.worker_index + n, 3) == 3
    assert worker.foreach_env(type) == [CountingEnv] * 2
    assert worker.foreach_trainable_policy(lambda _, name: name) == ["default_policy"]
    worker.policies_to_train = []
    assert worker.learn_on_batch(worker.sample()) == {}
    with pytest.raises(ConfigError, match="Did you mean 'default_policy'"):
        worker.get_policy("default_polcy")
