import gymnasium
import numpy as np
import pytest

from rollflow import NonFiniteError
from rollflow.envs import MultiAgentEnv
from rollflow.policies import RandomPolicy
from tests.helpers import make_worker


class Faulty(gymnasium.Env):
    """Has episodes of 7 steps. Environment 1 goes wrong at the given step of its third."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(1, start=4)

    def __init__(self, fault, at, index):
        self.fault, self.at, self.episodes = fault, (3, at) if index == 1 else None, 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.steps = self.episodes + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert (self.episodes, self.steps) != self.at, "It was stepped after the fault."
        self.steps += 1
        fault = self.fault if (self.episodes, self.steps) == self.at else None
        if fault == "raises":
            raise ZeroDivisionError
        obs, reward = (np.nan if fault == name else 0.0 for name in ("obs", "rewards"))
        return np.float32([obs]), reward, self.steps == 7, False, {"n": self.steps}


class FaultyForOne(MultiAgentEnv):
    observation_space, action_space = Faulty.observation_space, Faulty.action_space

    def __init__(self, *arguments):
        self.env = Faulty(*arguments)

    def reset(self, *, seed=None, options=None):
        return tuple({"a": part} for part in self.env.reset())

    def step(self, actions):
        obs, reward, done, _, info = self.env.step(actions["a"])
        return {"a": obs}, {"a": reward}, {"__all__": done}, {}, {"a": info}


def error_of(creator):
    worker = make_worker(creator, RandomPolicy, length=5, num_envs=2)
    with pytest.raises((ZeroDivisionError, NonFiniteError)) as caught:
        for _ in range(9):
            worker.sample()
    return caught.type, " ".join([str(caught.value), *caught.value.__notes__])


@pytest.mark.parametrize("kind", [Faulty, FaultyForOne])
@pytest.mark.parametrize("fault", ["raises", "obs", "rewards"])
@pytest.mark.parametrize("step", [2, 3, 6])
def test_an_error_names_its_step_episode_action_and_info(kind, fault, step):
    raised, text = error_of(lambda config: kind(fault, step, config.vector_index))
    assert raised is (ZeroDivisionError if fault == "raises" else NonFiniteError)
    # The third episode of the second of two environments, where the first ids are 2 and 3.
    assert "environment 1" in text and f"step {step} of episode 7, action " in text
    assert "4" in text.partition("action ")[2].partition("info")[0]
    assert f"'n': {step - (fault == 'raises')}" in text


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_so_does_that_of_a_vector(mode):
    def vector(fault):
        makers = [lambda index=index: Faulty(fault, 4, index) for index in range(2)]
        return lambda _: gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)

    assert "environment 1, step 4 of episode 7" in error_of(vector("rewards"))[1]
    assert "steps [4, 4] of episodes [6, 7]" in error_of(vector("raises"))[1]
