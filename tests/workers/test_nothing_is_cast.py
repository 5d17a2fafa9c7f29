import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from rollflow import ConfigError, PolicySpec
from rollflow.envs import CountingEnv, MultiAgentEnv
from rollflow.policies import Policy, PPOPolicy
from rollflow.workers import RolloutWorker
from tests.helpers import ZeroPolicy, make_worker
from tests.many_agents import Unlike

BYTES = spaces.Box(0, 255, (2,), np.uint8)


class Showing(gymnasium.Env):
    """Episodes of two steps. The observation at time `when` is `odd`, and the others are zeros."""

    def __init__(self, space=BYTES, odd=None, when=None, actions=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(3)
        self.odd, self.when = odd, when

    def observe(self):
        space = self.observation_space
        return self.odd if self.time == self.when else np.zeros(space.shape, space.dtype)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observe(), 0.0, False, self.time == 2, {}


class OldGym:
    def __init__(self, env):
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self):
        return self.env.reset()[0]

    def step(self, action):
        obs, reward, _, truncated, _ = self.env.step(action)
        return obs, reward, truncated, {"TimeLimit.truncated": truncated}


class Vector(gymnasium.vector.VectorEnv):
    """Of one member. Unlike Gymnasium's, it passes observations on as they are."""

    num_envs, autoreset_mode = 1, AutoresetMode.SAME_STEP

    def __init__(self, env):
        self.member = env
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space

    def reset(self, *, seed=None, options=None):
        return np.array([self.member.reset()[0]]), {}

    def step(self, actions):
        obs, reward, terminated, truncated, _ = self.member.step(actions[0])
        now = self.reset()[0] if truncated else np.array([obs])
        return now, [reward], [terminated], [truncated], {"final_obs": [obs]}


class ManyAgents(MultiAgentEnv):
    def __init__(self, env):
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed=None, options=None):
        return {"a": self.env.reset(seed=seed)[0]}, {}

    def step(self, actions):
        obs, reward, _, truncated, _ = self.env.step(actions["a"])
        return {"a": obs}, {"a": reward}, {}, {"__all__": truncated}, {}


def serial(env):
    return env


def rows_of(route, policy=ZeroPolicy, **env):
    batch = make_worker(lambda _: route(Showing(**env)), policy, 4, 1).sample()
    return batch["default_policy"] if route is ManyAgents else batch


@pytest.mark.parametrize("route", [serial, OldGym, Vector, ManyAgents])
@pytest.mark.parametrize("when", [0, 1, 2])
class TestObservations:
    @pytest.mark.parametrize(
        ("space", "odd", "message"),
        [
            (BYTES, np.array([0.2, 0.8]), "uint8 cannot hold 0.2"),
            (BYTES, np.array([1, 300]), "uint8 cannot hold 300"),
            (BYTES, np.array([7], np.uint8), "obs has shape .1,."),
            (spaces.Box(-np.inf, np.inf, (1,), np.float16), np.float32([1e6]), "float16 cannot"),
            (spaces.Discrete(3), np.float64(1.5), "int64 cannot hold 1.5"),
            (spaces.Discrete(3), 3, "obs holds 3"),
        ],
    )
    def test_one_that_does_not_fit_is_refused(self, route, when, space, odd, message):
        with pytest.raises(ConfigError, match=message):
            rows_of(route, space=space, odd=odd, when=when)

    def test_one_of_another_dtype_is_kept_if_it_fits(self, route, when):
        rows = rows_of(route, odd=np.array([3.0, 255.0]), when=when)
        assert [rows["obs"][0], *rows["new_obs"][:2]][when].tolist() == [3, 255]


def scripted(actions=(0,), extras=({},)):
    """A policy that gives these in turn, for one environment."""
    turns = zip(itertools.cycle(actions), itertools.cycle(extras))

    class Scripted(Policy):
        def compute_actions(self, obs, state=None, explore=True):
            action, extra = next(turns)
            return [action], [], {name: np.array([value]) for name, value in extra.items()}

    return Scripted


@pytest.mark.parametrize("route", [serial, Vector, ManyAgents])
class TestPolicies:
    @pytest.mark.parametrize(
        ("space", "actions", "message"),
        [
            (spaces.Discrete(3), [1.0, 0.7], "actions.*int64 cannot hold 0.7"),
            (spaces.Discrete(3), [1, -1], "actions holds -1"),
            (spaces.MultiBinary(2), [[0, 1], [2, 0]], "actions holds 2"),
            (spaces.Box(-1, 1, (2,)), [[0, 1], [0.5]], "actions of shape .1, 1."),
        ],
    )
    def test_an_action_that_does_not_fit_is_refused(self, route, space, actions, message):
        with pytest.raises((ConfigError, ValueError), match=message):
            rows_of(route, scripted(actions), actions=space)

    @pytest.mark.parametrize("values", [[0, 0.5], ["a", "longer"], [True, 7]])
    def test_an_extra_column_widens(self, route, values):
        rows = rows_of(route, scripted(extras=[{"note": value} for value in values]))
        assert rows["note"].tolist() == values * 2

    @pytest.mark.parametrize(
        "extras",
        [
            [{}, {"note": 1}],
            [{"note": 1}, {}],
            [{"note": [1, 2]}, {"note": [1]}],
            [{"note": 1}, {"note": "a"}],
        ],
    )
    def test_an_extra_that_makes_no_column_is_refused(self, route, extras):
        with pytest.raises(ValueError, match="'note'"):
            rows_of(route, scripted(extras=extras))


@pytest.mark.parametrize(
    ("place", "name"), [(0, "obs"), (1, "rewards"), (2, "terminateds"), (3, "truncateds")]
)
def test_one_value_for_a_whole_vector_environment_is_refused(place, name):
    class Short(VectorWrapper):
        def step(self, actions):
            result = list(self.env.step(actions))
            result[place] = result[place][:1]
            return result

    with pytest.raises(ConfigError, match=f"{name} of shape .1,.*each of its 2"):
        make_worker(lambda _: Short(SyncVectorEnv([CountingEnv] * 2)), ZeroPolicy).sample()


def test_a_policy_may_not_act_beyond_its_agents_bounds():
    wide = PolicySpec(PPOPolicy, action_space=spaces.Box(-2, 2, (1,)))
    with pytest.raises(ConfigError, match="agent 'b'.*may lie outside its own"):
        RolloutWorker(
            env_creator=Unlike,
            policy_spec={"a": PolicySpec(PPOPolicy), "b": wide},
            policy_mapping_fn=lambda agent_id: agent_id,
        ).sample()
