import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rollflow import ConfigError
from rollflow.algorithms.td3 import TD3Policy
from rollflow.policies import (
    Distribution,
    DistributionExploration,
    GaussianNoise,
    PPOPolicy,
    RandomWarmUp,
)

OBS, WIDE = Box(0, 1, (1,)), Box(np.float32([0, -10]), np.float32([4, 10]))
ROWS = np.zeros((4000, 1), np.float32)


def td3(**config):
    return TD3Policy(OBS, WIDE, {"seed": 0, "model": {"fcnet_hiddens": [4]}, **config})


@pytest.mark.parametrize("normalize_actions", [True, False])
def test_a_warm_up_is_uniform_and_noise_is_a_share_of_half_the_range(normalize_actions):
    policy = td3(normalize_actions=normalize_actions, random_timesteps=10)
    at_first = policy.compute_actions(ROWS)[0]
    assert at_first.std(0) == pytest.approx(np.array([4, 20]) / math.sqrt(12), rel=0.05)
    assert (policy.compute_actions(ROWS, explore=False)[0] == [2, 0]).all()
    policy.on_global_var_update({"timestep": 10})
    later = policy.compute_actions(ROWS)[0]
    assert later.mean(0) == pytest.approx([2, 0], abs=0.06)
    assert later.std(0) == pytest.approx([0.2, 1], rel=0.05)


def test_ornstein_uhlenbeck_noise_lingers_in_each_row_and_is_saved():
    config = {"noise_type": "ornstein_uhlenbeck", "random_timesteps": 0, "noise_theta": 0.25}
    policy = td3(**config)
    *_, before, after = (policy.compute_raw_actions(ROWS)[0][:, 0] for _ in range(30))
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(0.75, abs=0.03)
    assert after.std() == pytest.approx(0.1 / math.sqrt(1 - 0.75**2), rel=0.05)
    (other := td3(**config)).set_state(policy.get_state())
    assert (other.compute_actions(ROWS)[0] == policy.compute_actions(ROWS)[0]).all()


def test_a_warm_up_keeps_to_the_mask_and_stores_its_own_probabilities():
    class Warming(PPOPolicy):
        def make_exploration(self):
            return RandomWarmUp(self, 10, DistributionExploration(self))

    policy = Warming(Dict({"action_mask": MultiBinary(3)}), Discrete(3))
    policy.set_weights(policy.get_weights() | {"policy.head.bias": np.array([9.0, 0, 0])})
    actions, _, extras = policy.compute_actions({"action_mask": np.tile([1, 0, 1], (4000, 1))})
    assert np.bincount(actions) == pytest.approx([2000, 0, 2000], rel=0.1)
    assert extras["action_logp"] == pytest.approx(math.log(0.5))


def test_a_users_distribution_knows_its_space_and_a_rule_that_would_not_run_is_refused():
    class Middle(Distribution):
        def __init__(self, inputs, model):
            self.highest = torch.as_tensor(self.space.high)
            super().__init__(inputs, model)

        required_model_output_shape = staticmethod(lambda space, config: 2)

        def sample(self):
            return self.highest.expand(len(self.inputs), -1)

        def logp(self, actions):
            return 0 * actions[:, 0]

    class Noisy(PPOPolicy):
        def make_exploration(self):
            return GaussianNoise(self)

    config = {"model": {"custom_action_dist": Middle}, "normalize_actions": False}
    assert PPOPolicy(OBS, WIDE, config).compute_single_action([0])[0].tolist() == [4, 10]
    with pytest.raises(ConfigError, match="would never run"):
        Noisy(OBS, WIDE, config)
    with pytest.raises(ConfigError, match="GaussianNoise needs a bounded Box"):
        Noisy(OBS, Discrete(2)).compute_single_action([0])
