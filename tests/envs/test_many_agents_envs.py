import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollflow import ConfigError, NonFiniteError
from rollflow.policies import PPOPolicy
from rollflow.policies.random_policy import RandomPolicy
from tests.helpers import assert_same, run_python
from tests.many_agents import CLOCK, Relay, Visitors, clock, simple_spread, tic_tac_toe, worker_for


class OldRelay:
    """RLlib 1.x's interface, on no base class."""

    _agent_ids = {"a", "b"}
    observation_space = spaces.Dict({"a": CLOCK, "b": CLOCK})
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.game = Relay(truncate=True)

    def reset(self):
        return self.game.reset()[0]

    def step(self, actions):
        obs, rewards, _, truncateds, _ = self.game.step(actions)
        over = truncateds["__all__"]
        dones = dict.fromkeys([*obs, "__all__"], over)
        return obs, rewards, dones, {agent: {"TimeLimit.truncated": over} for agent in obs}


class MultiAgentEnv(gymnasium.Env):
    """The shape of today's RLlib class."""

    observation_space = action_space = None


class NewRelay(MultiAgentEnv):
    observation_spaces = dict.fromkeys("ab", CLOCK)
    action_spaces = dict.fromkeys("ab", spaces.Discrete(2))

    def __init__(self):
        self.game = Relay(truncate=True)
        self.reset, self.step = self.game.reset, self.game.step


def turn_based_relay(env_config):
    from pettingzoo import AECEnv

    class TurnBased(AECEnv):
        possible_agents, metadata, render_mode = ["a", "b"], {}, None

        def observation_space(self, agent):
            return CLOCK

        def action_space(self, agent):
            return spaces.Discrete(2)

        def observe(self, agent):
            return clock(self.time)

        def reset(self, seed=None, options=None):
            self.time, self.agents, self.agent_selection = 0, ["a", "b"], "a"
            self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
            self.terminations, self.truncations = dict.fromkeys("ab"), dict.fromkeys("ab")
            self.infos = {"a": {}, "b": {}}

        def step(self, action):
            if self.truncations[self.agent_selection]:
                return self._was_dead_step(action)
            self._cumulative_rewards[self.agent_selection] = 0
            self.time, self.rewards = self.time + 1, {"a": 1, "b": 1}
            self.truncations = dict.fromkeys("ab", self.time == 5)
            self.agent_selection = "ab"[self.time % 2]
            return self._accumulate_rewards()

    return TurnBased()


@pytest.mark.parametrize("env", [OldRelay, NewRelay, turn_based_relay])
def test_every_interface_gives_the_same_batches(env):
    ours = worker_for(Relay, 13, num_envs=2, env_config={"truncate": True}).sample()
    theirs = worker_for(env, 13, num_envs=2).sample()
    for name in "ab":
        assert_same(theirs[name]["new_obs"], ours[name]["new_obs"])
        assert_same(dict(theirs[name]), dict(ours[name]))


def test_a_parallel_pettingzoo_environment_is_truncated_at_its_limit():
    worker = worker_for(simple_spread, 10, ids=None, num_envs=2, env_config={"max_cycles": 5})
    batch = worker.sample()
    rows = batch["default_policy"]
    assert (batch.count, batch.agent_steps()) == (20, 60)
    assert rows["agent_index"].tolist() == np.repeat([0, 1, 2] * 4, 5).tolist()
    assert (rows["truncateds"].sum(), rows["terminateds"].sum()) == (12, 0)
    returns = [episode.reward for episode in worker.take_episodes().latest]
    assert sum(returns) == pytest.approx(rows["rewards"].sum(), rel=1e-5)


@pytest.mark.parametrize("policy", [PPOPolicy, RandomPolicy])
def test_tic_tac_toe_is_played_legally_and_the_loser_is_told(policy):
    worker = worker_for(tic_tac_toe, 200, policy, ids=None, batch_mode="complete_episodes")
    batch = worker.sample()
    rows = batch["default_policy"]
    assert batch.count == rows.count
    assert rows["obs"]["action_mask"][np.arange(rows.count), rows["actions"]].all()
    assert (rows["rewards"] == 1).sum() == (rows["rewards"] == -1).sum() > 10
    assert not rows["rewards"][~rows["terminateds"]].any()


class MaskInInfo(Relay):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"a": {"action_mask": [0, 1]}}

    def step(self, actions):
        assert list(actions.values()) == [1 - self.time % 2]
        *rest, infos = super().step(actions)
        return *rest, {agent: {"action_mask": np.eye(2)[1 - self.time % 2]} for agent in infos}


def test_a_mask_in_the_info_joins_the_observation():
    rows = worker_for(MaskInInfo, 40).sample()["b"]
    assert rows["obs"]["action_mask"].tolist() == [[1, 0]] * 16


def test_agents_join_and_leave():
    worker = worker_for(Visitors, 4, ids=None)
    rows = worker.sample()["default_policy"]
    assert rows["agent_index"].tolist() == [0, 0, 1, 1, 2, 2, 3]
    assert rows["obs"][:, 0].tolist() == [0, 1, 1, 2, 2, 3, 3]
    assert rows["new_obs"][:, 0].tolist() == [1, 2, 2, 3, 3, 4, 4]
    assert rows["terminateds"].tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert rows["truncateds"].tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert worker.take_episodes().latest[0].policy_rewards == {"default_policy": (7, 4)}


def spoiled(place, value):
    class Spoiled(Relay):
        def step(self, actions):
            result = list(super().step(actions))
            result[place] = value
            result[3] = {}
            return result

    return Spoiled


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (0, {"b": clock(np.nan)}, NonFiniteError, "'obs' .worker 0, environment 0, agent 'b'"),
        (0, {"b": np.zeros(3)}, ConfigError, "observation of 'b' does not fit policy 'b'"),
        (1, {"b": np.inf}, NonFiniteError, "'rewards' .*agent 'b'"),
        (1, 1.0, ConfigError, "dictionaries by agent id"),
        (2, {}, ConfigError, "__all__"),
        (4, {"b": {"action_mask": [1, 0]}}, ConfigError, "mask in reset's infos"),
    ],
)
def test_a_faulty_environment_is_told_what_is_wrong(place, value, error, message):
    with pytest.raises(error, match=message):
        worker_for(spoiled(place, value), 2).sample()


def test_pettingzoo_is_not_imported_for_other_environments():
    assert not run_python("""
        import sys, rollflow.workers, rollflow.envs
        print(*{"pettingzoo"} & sys.modules.keys(), end="")
    """)


def test_the_random_policy_stays_within_any_space():
    parts = [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)]
    parts += [spaces.Box(-np.inf, 3, (2,)), spaces.Box(0, 4, (2,), np.int32)]
    space = spaces.Tuple(parts)
    actions = RandomPolicy(CLOCK, space, {"seed": 0}).compute_actions(np.zeros((50, 1)))[0]
    assert all(space.contains(row) for row in zip(*actions, strict=True))
    assert set(actions[0]) == {2, 3, 4}
