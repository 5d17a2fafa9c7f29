import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from ray import tune

from rollflow import ConfigError, register_env
from rollflow.envs import CountingEnv, MatchingEnv
from rollflow.envs.spaces import as_gymnasium_space
from tests.helpers import ZeroPolicy, make_worker


class WithKeywords(CountingEnv):
    def __init__(self, render_mode=None, length=3):
        super().__init__({"length": length})


register_env("ours", CountingEnv)
gymnasium.register("Keywords-v0", WithKeywords)


@pytest.mark.parametrize(
    "env",
    [
        "ours",
        "tunes",
        "Keywords-v0",
        f"{__name__}:Keywords-v0",
        "rollflow.envs:CountingEnv",
        CountingEnv,
        WithKeywords,
        lambda anything: CountingEnv(anything),
    ],
)
def test_each_way_to_name_an_environment_passes_its_config(env):
    tune.register_env("tunes", CountingEnv)
    batch = make_worker(env, ZeroPolicy, 5, 1, env_config={"length": 5}).sample()
    assert batch["dones"].tolist() == [False] * 4 + [True]


def test_each_copy_knows_its_place():
    places = []
    make_worker(
        lambda c: places.append((c.worker_index, c.vector_index)) or CountingEnv(), num_envs=3
    )
    assert places == [(0, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("env", "env_config", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("ALE/Pnog-v5", {}, "Did you mean 'ALE/Pong-v5'"),
        ("envpool/CartPol-v1", {}, "Did you mean 'envpool/CartPole-v1'"),
        ("no_such_module:Env", {}, "Cannot import"),
        ("rollflow.envs:CountEnv", {}, "Did you mean 'CountingEnv'"),
        ("CartPole-v1", {"gravity": 1}, "'env_config' does not fit.*gravity"),
        (WithKeywords, {"lenght": 1}, "'env_config' does not fit.*lenght"),
        (CountingEnv(), {}, "already made"),
        (lambda config: None, {}, "not an environment"),
        (
            MatchingEnv,
            {"space": spaces.Dict(name=spaces.Text(4))},
            "obs.name is Text.*MultiDiscrete",
        ),
        (MatchingEnv, {"space": spaces.Box(0, 9, (1,), int)}, "Use a MultiDiscrete"),
    ],
)
def test_what_cannot_work_is_refused_with_the_nearest_choice(env, env_config, message):
    with pytest.raises(ConfigError, match=message):
        make_worker(env, env_config=env_config)


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    class Short(CountingEnv):
        def step(self, action):
            return np.zeros(1, np.float32), 0.0, False, False, {}

    with pytest.raises(ValueError, match=r"obs has shape \(1,\)"):
        make_worker(Short).sample()


def test_old_spaces_convert():
    def nest(s):
        parts = (s.Discrete(3, start=1), s.MultiBinary(2), s.MultiDiscrete([2, 3]))
        return s.Dict({"a": s.Box(0, 1, (2,)), "b": s.Tuple(parts)})

    assert as_gymnasium_space(nest(gym.spaces)) == nest(spaces)


def test_a_keyword_that_merely_sounds_like_a_config_is_a_keyword():
    class Sized(CountingEnv):
        def __init__(self, context_length):
            super().__init__({"length": context_length + 0})

    assert (
        make_worker(Sized, ZeroPolicy, 1, env_config={"context_length": 1}).sample()["dones"].all()
    )
    with pytest.raises(ConfigError, match="all of 'env_config' as 'context_length'"):
        make_worker(Sized)


def test_a_category_outside_its_space_is_refused():
    def off_by_one(_):
        return gymnasium.wrappers.TransformObservation(MatchingEnv(), lambda obs: obs + 1, None)

    with pytest.raises(ConfigError, match=r"obs holds 4, which is outside Discrete\(4\)"):
        make_worker(off_by_one).sample()
