"""Small environments with many agents, whose every row can be worked out by hand."""

import numpy as np
from gymnasium import spaces

from rollflow import PolicySpec
from rollflow.envs import MultiAgentEnv
from rollflow.policies import PPOPolicy
from rollflow.workers import RolloutWorker

CLOCK = spaces.Box(0, 100, (1,))


def clock(time):
    return np.array([time], np.float32)


class Relay(MultiAgentEnv):
    """Agents take turns, a at even times. Both earn 1 on every step, and observe the time."""

    possible_agents = ("a", "b")
    observation_space = CLOCK
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, truncate=False):
        self.length, self.truncate, self.obs = length, truncate, clock(0)

    def reset(self, *, seed=None, options=None):
        self.obs[0] = self.time = 0
        return {"a": self.obs}, {}

    def step(self, actions):
        assert list(actions) == ["ab"[self.time % 2]]
        self.obs[0] = self.time = self.time + 1  # One array for all, overwritten.
        over = self.time == self.length
        obs = dict.fromkeys("ab" if over else "ab"[self.time % 2], self.obs)
        flags = {"__all__": over and not self.truncate}, {"__all__": over and self.truncate}
        return obs, {"a": 1, "b": 1}, *flags, {agent: {"time": self.time} for agent in obs}


class Visitors(MultiAgentEnv):
    """A new agent comes in each step, and stays for two. No id is ever used again."""

    observation_space = CLOCK
    action_space = spaces.Discrete(2)

    def __init__(self, length=4):
        self.length, self.newest = length, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.newest = 0, self.newest + 1
        return {self.newest: clock(0)}, {}

    def step(self, actions):
        self.time, self.newest = self.time + 1, self.newest + 1
        obs = {agent: clock(self.time) for agent in [*actions, self.newest]}
        left = {agent: agent == self.newest - 2 for agent in actions}
        return obs, dict.fromkeys(actions, 1.0), left, {"__all__": self.time == self.length}, {}


class Unlike(MultiAgentEnv):
    """Two agents with different spaces, and random observations."""

    observation_spaces = {"a": spaces.Discrete(3), "b": spaces.Box(-1, 1, (2,))}
    action_spaces = {"a": spaces.Discrete(3), "b": spaces.Box(-1, 1, (1,))}

    def reset(self, *, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.wanted = self.rng.integers(3)
        return {"a": self.wanted, "b": self.rng.uniform(-1, 1, 2)}

    def step(self, actions):
        assert self.action_spaces["b"].contains(actions["b"])
        self.time += 1
        rewards = {"a": actions["a"] == self.wanted, "b": actions["b"][0]}
        return self.observe(), rewards, {}, {"__all__": self.time == 7}, {}


def by_name(agent_id):
    return agent_id


def tic_tac_toe(env_config):
    import pettingzoo

    return pettingzoo.make("aec", "classic/tictactoe-v3", screen_height=10)


def simple_spread(env_config):
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env(**env_config)


def worker_for(
    env, length, policy=PPOPolicy, ids=("a", "b"), mapping=by_name, num_envs=1, **config
):
    """Without `ids`, all agents share the default policy."""
    return RolloutWorker(
        env_creator=env,
        policy_spec={name: PolicySpec(policy) for name in ids} if ids else policy,
        policy_mapping_fn=mapping if ids else None,
        rollout_fragment_length=length,
        num_envs=num_envs,
        policy_config={"seed": 0, **config},
    )
