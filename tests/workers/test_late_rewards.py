import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollflow import ConfigError, MultiAgentBatch
from rollflow.envs import MultiAgentEnv
from rollflow.sampling import agent_mapping
from tests.helpers import ZeroPolicy, assert_same
from tests.many_agents import CLOCK, Relay, Visitors, clock, worker_for

MODES = ["truncate_episodes", "complete_episodes"]


class Scouting(MultiAgentEnv):
    """a moves twice and ends. b plays on to step 6, at which both get 10, and a pays a cost."""

    possible_agents = ("a", "b")
    observation_space, action_space = CLOCK, spaces.Discrete(2)

    def __init__(self, truncate=False):
        self.truncate = truncate

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"a": clock(0), "b": clock(0)}, {}

    def step(self, actions):
        self.time += 1
        over = self.time == 6
        rewards = dict.fromkeys("ab", 10) if over else dict.fromkeys(actions, 1)
        flags = [{"__all__": over}, {}]
        flags[self.truncate]["a"] = self.time == 2
        infos = {"a": {"cost": 5}} if over else {}
        return dict.fromkeys(actions, clock(self.time)), rewards, *flags, infos


class CountsCosts(ZeroPolicy):
    summed_infos = ("cost",)


def sampled(worker, steps):
    batches = []
    while sum(batch.count for batch in batches) < steps:
        batches.append(worker.sample())
    return MultiAgentBatch.concat_samples(batches)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 12])
def test_a_late_reward_is_in_the_agents_last_row(length, truncate, mode):
    config = {"batch_mode": mode, "env_config": {"truncate": truncate}}
    worker = worker_for(Scouting, length, CountsCosts, **config)
    rows = sampled(worker, 12)["a"]
    assert rows["rewards"].tolist() == [1, 11] * 2
    assert rows["new_obs"][:, 0].tolist() == [1, 2] * 2
    assert rows["truncateds" if truncate else "terminateds"].tolist() == [False, True] * 2
    assert rows["infos"].tolist() == [{}, {"cost": 5}] * 2
    assert worker.take_episodes().latest[0].policy_rewards["a"] == (12, 1)


def test_a_held_row_survives_saving_and_keeps_its_memory():
    config = {"model": {"use_lstm": True, "lstm_cell_size": 4}, "env_config": {"truncate": True}}
    worker, restored = (worker_for(Scouting, 3, **config) for _ in range(2))
    first = worker.sample()["a"]
    state = pickle.loads(pickle.dumps(worker.get_state()))
    restored.set_learned_state(state)
    assert restored.set_sampling_state(state) is None
    last = restored.sample()["a"]
    assert last["rewards"].tolist() == [11]
    assert_same(last["state_in"][0], first["state_out"][-1])
    assert_same(last["value_targets"], worker.sample()["a"]["value_targets"])


class Crowd(MultiAgentEnv):
    """Agents come, go and come back at random. Any that has moved may be paid at any time."""

    observation_space, action_space = CLOCK, spaces.Discrete(2)

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.time, self.moved = 0, set()
        return {0: clock(0)}, {}

    def step(self, actions):
        self.time += 1
        self.moved |= actions.keys()
        leaving = {agent: self.rng.random() < 0.4 for agent in actions}
        obs = dict.fromkeys([*actions, int(self.rng.integers(4))], clock(self.time))
        rewards = {agent: int(self.rng.integers(3)) for agent in sorted(self.moved)}
        rewards = {
            a: r for a, r in rewards.items() if self.time < 8 or a in actions or a not in obs
        }
        return obs, rewards, leaving, {"__all__": self.time == 8}, {}


@settings(max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([1, 2, 3, 4, 6, 24]), st.sampled_from(MODES))
def test_the_rows_hold_all_that_is_reported(seed, length, mode):
    config = {"batch_mode": mode, "env_config": {"seed": seed}}
    worker = worker_for(Crowd, length, ZeroPolicy, ids=None, **config)
    episodes = sampled(worker, 24)["default_policy"]
    held = [
        episodes["rewards"][episodes["eps_id"] == e].sum() for e in np.unique(episodes["eps_id"])
    ]
    assert held == [episode.reward for episode in worker.take_episodes().latest]


def test_a_forgotten_agents_row_is_handed_out_and_a_later_reward_is_refused(monkeypatch):
    class Late(Visitors):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards | ({1: 10} if self.time == 7 else {}), *rest

    monkeypatch.setattr(agent_mapping, "_MOST_REMEMBERED", 2)
    worker = worker_for(Late, 6, ZeroPolicy, ids=None, env_config={"length": 50})
    assert worker.sample()["default_policy"]["terminateds"].sum() == 5 - 2
    with pytest.raises(ConfigError, match="agent 1 was rewarded.*last 2 that left"):
        worker.sample()


@pytest.mark.parametrize("key", ["team", "__all__"])
def test_a_reward_for_something_that_is_no_agent_is_refused(key):
    class Team(Relay):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, {key: 1}, *rest

    with pytest.raises(ConfigError, match=f"'{key}'.*team's reward to each of its agents"):
        worker_for(Team, 5, ZeroPolicy, ids=None).sample()


def test_an_agent_that_had_no_turn_has_a_return_and_no_row():
    worker = worker_for(Relay, 1, ZeroPolicy, env_config={"length": 1})
    assert "b" not in worker.sample()
    assert worker.take_episodes().latest[0].policy_rewards == {"a": (1, 1), "b": (1, 1)}


class Unobserved(Relay):
    """The time limit gives b no observation. Its last move, at time 3, earns `pay`."""

    def __init__(self, pay=0):
        super().__init__(truncate=True)
        self.pay = pay

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        if self.time > 3:
            rewards["b"] = self.pay
        return ({"a": obs["a"]} if self.time == 5 else obs), rewards, *rest


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", [{}, {"use_lstm": True, "lstm_cell_size": 4}])
def test_without_a_last_observation_the_segment_ends_a_row_earlier(model, mode):
    config = {"gamma": 0.5, "model": model, "batch_mode": mode}
    worker = worker_for(Unobserved, 5, **config)
    rows = worker.sample()["b"]
    whole = worker_for(Relay, 5, **config).sample()["b"]
    assert (rows["obs"].tolist(), rows["new_obs"].tolist()) == ([[1]], [[3]])
    assert rows["truncateds"].tolist() == [True]
    assert rows["value_targets"][0] == pytest.approx(3 + 0.5 * whole["vf_preds"][1], abs=1e-5)
    assert worker.take_episodes().latest[0].policy_rewards["b"] == (3, 1)


def test_without_a_last_observation_a_reward_is_refused():
    with pytest.raises(ConfigError, match="'b' was truncated without a last observation"):
        worker_for(Unobserved, 5, env_config={"pay": 1}).sample()
