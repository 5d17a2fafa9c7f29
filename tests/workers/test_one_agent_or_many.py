import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollflow.envs import MultiAgentEnv
from rollflow.policies import DQNPolicy, PPOPolicy
from tests.helpers import make_worker
from tests.many_agents import Relay, worker_for

LSTM = {
    "use_lstm": True,
    "lstm_cell_size": 4,
    "max_seq_len": 3,
    "lstm_use_prev_action": True,
    "lstm_use_prev_reward": True,
}


class Wandering(gymnasium.Env):
    """Random observations and episode ends. Each copy's rewards have a mean of their own."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, config):
        self.action_space, self.mean = config["actions"], 3.0 * (-1) ** config.vector_index

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(5, 2, 2), {}

    def step(self, action):
        end, reward = self.np_random.integers(8), self.np_random.normal(self.mean)
        return self.np_random.normal(5, 2, 2), reward, end == 0, end == 1, {"end": end}


class AsManyAgents(MultiAgentEnv):
    possible_agents = ("only",)

    def __init__(self, config):
        self.env = Wandering(config)
        self.observation_space, self.action_space = (
            self.env.observation_space,
            self.env.action_space,
        )

    def reset(self, *, seed=None, options=None):
        return tuple({"only": value} for value in self.env.reset(seed=seed))

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions["only"])
        flags = ({"only": flag, "__all__": flag} for flag in (terminated, truncated))
        return {"only": obs}, {"only": reward}, *flags, {"only": info}


def assert_close(many, one, name):
    if isinstance(one, np.ndarray) and one.dtype == object:
        many, one = many.tolist(), one.tolist()
    tree.assert_same_structure(many, one)
    for found, wanted in zip(tree.flatten(many), tree.flatten(one), strict=True):
        assert np.asarray(found).dtype == np.asarray(wanted).dtype, name
        if wanted is not None:
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-6, err_msg=name)


@settings(max_examples=60)
@given(
    kind=st.sampled_from(
        [
            (PPOPolicy, spaces.Discrete(3), {}),
            (PPOPolicy, spaces.Box(15, 25, (2,)), {}),
            (PPOPolicy, spaces.Discrete(3), LSTM),
            (PPOPolicy, spaces.Box(15, 25, (2,)), LSTM),
            (DQNPolicy, spaces.Discrete(3), {}),
        ]
    ),
    length=st.integers(1, 9),
    num_envs=st.integers(1, 3),
    config=st.fixed_dictionaries(
        {
            "seed": st.integers(0, 99),
            "batch_mode": st.sampled_from(["truncate_episodes", "complete_episodes"]),
            "normalize_rewards": st.booleans(),
            "clip_rewards": st.sampled_from([False, True, 2.5]),
            "observation_filter": st.sampled_from(["MeanStdFilter", "NoFilter"]),
            "extra_columns": st.sampled_from([["infos", "prev_actions", "prev_rewards"], []]),
        }
    ),
)
def test_one_agent_gives_the_same_numbers_through_either_collector(kind, length, num_envs, config):
    policy, actions, memory = kind
    config["normalize_rewards"] &= policy is not DQNPolicy  # Replay refuses it.
    config |= {"env_config": {"actions": actions}, "model": {"fcnet_hiddens": [4], **memory}}
    workers = [
        make_worker(e, policy, length, num_envs, **config) for e in (AsManyAgents, Wandering)
    ]
    for _ in range(4):
        batch, one = (worker.sample() for worker in workers)
        many = batch["default_policy"]
        assert batch.count == one.count
        assert many.keys() - one.keys() == {"agent_index"}
        for name in [*one, "new_obs"]:
            assert_close(many[name], one[name], name)

        normalizers = [worker.get_policy().normalizers for worker in workers]
        assert_close(*(each.get_pending() for each in normalizers), "moments")
        for each in normalizers:
            each.merge(each.take_pending())

        episodes = [
            [(e.reward, e.length, e.env_index, e.policy_rewards) for e in w.take_episodes().latest]
            for w in workers
        ]
        assert_close(*episodes, "episodes")


def test_each_agent_of_a_policy_has_a_running_return_of_its_own():
    worker = worker_for(Relay, 5, ids=None, normalize_rewards=True, gamma=0.5)
    rewards = worker.sample()["default_policy"]["rewards"]
    returns = [2, 3, 2.5, 3, 3.5]
    np.testing.assert_allclose(rewards, np.array([2, 2, 1, 3, 2]) / np.std(returns), 1e-6)


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_running_returns_are_restored_and_an_older_state_loads(mode):
    def uneven(config):
        return Relay(5 + 2 * config.vector_index)

    config = {"num_envs": 2, "normalize_rewards": True, "batch_mode": mode}
    worker, restored, older = (worker_for(uneven, 2, **config) for _ in range(3))
    worker.sample()
    state = worker.get_state()
    restored.set_learned_state(state)
    restored.set_sampling_state(state)

    del state["sampler"]["agents_returns"]
    state["sampler"]["running_returns"] = {"a": 1.0, "b": 1.0}
    for episode in state["sampler"]["running"]:
        for agent in episode["agents"]:
            del agent["ending"], agent["scaled_rewards"]
    older.set_learned_state(state)
    assert older.set_sampling_state(state) is None

    wanted = worker.sample()["a"]
    assert_close(restored.sample()["a"]["rewards"], wanted["rewards"], "rewards")
    assert_close(older.sample()["a"]["obs"], wanted["obs"], "obs")
