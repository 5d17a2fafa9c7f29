"""Losses of the off-policy methods on numbers that were worked by hand.

A network without hidden layers is linear, so its outputs can be set through its head.
"""

import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rollflow.algorithms.td3 import TD3Policy
from rollflow.policies import (
    BCPolicy,
    CQLPolicy,
    DiscreteCQLPolicy,
    DQNPolicy,
    IQLPolicy,
    MARWILPolicy,
)
from rollflow.testing import make_batch
from tests.helpers import FRAMEWORKS

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)

OBS, TORQUE = Box(0, 9, (1,)), Box(-2, 2, (1,))


def linear(kind, actions, framework, weights=(), obs=OBS, **config):
    config |= {"framework": framework, "compile": False, "seed": 0, "model": {"fcnet_hiddens": []}}
    policy = kind(obs, actions, config)
    given = {name: 0 * w if name[:6] != "noise." else w for name, w in policy.get_weights().items()}
    for name, value in dict(weights).items():
        given[name] = np.reshape(value, given[name].shape)
    policy.set_weights(given)
    return policy


def statistics(policy, batch, **options):
    return policy.compute_gradients(batch, **options)[1]["learner_stats"]


@pytest.mark.parametrize(("ended", "wanted"), [(False, [0.1, 0.25, 0.65]), (True, [0, 0.5, 0.5])])
def test_c51_projects_the_target_onto_its_atoms(framework, ended, wanted):
    config = {"num_atoms": 3, "v_min": -1, "v_max": 1, "gamma": 1, "dueling": False}
    weights = {"target.policy.head.bias": np.log([0.2, 0.3, 0.5])}
    policy = linear(DQNPolicy, Discrete(1), framework, weights, **config)
    gradients, info = policy.compute_gradients(make_batch(rewards=[0.5], terminateds=[ended]))
    assert 1 / 3 - gradients["policy.head.bias"] == pytest.approx(wanted, abs=1e-6)
    assert info["td_error"] == pytest.approx([math.log(3)])
    assert info["learner_stats"]["mass_beyond_atoms"] == pytest.approx(0 if ended else 0.5)


def test_c51_is_dueling_over_the_legal_actions_alone(framework):
    obs = Dict({"action_mask": MultiBinary(3)})
    logits = [[0, 0, 0], [math.log(9), 0, 50]]  # By atom, and then action.
    weights = {"policy.head.bias": [*np.ravel(logits), 0, math.log(3)]}
    policy = linear(DQNPolicy, Discrete(3), framework, weights, obs, num_atoms=2, v_min=0, v_max=1)
    masked = {"action_mask": np.array([[1, 1, 0]], np.int8)}
    assert policy.compute_q_values(masked)[0, :2] == pytest.approx([0.9, 0.5])
    assert policy.compute_q_values(masked)[0, 2] < -1e6
    assert {policy.compute_actions(masked)[0][0] for _ in range(30)} == {0, 1}


def test_noisy_layers_explore_learn_their_noise_and_are_quiet_in_evaluation(framework):
    weights = {"policy.head.bias": [0.01, 0]}
    policy = linear(DQNPolicy, Discrete(2), framework, weights, Box(0, 9, (4,)), noisy=True)
    assert policy.epsilon == 0 and (policy.get_weights()["noise.policy.head.weight"] == 0.25).all()
    obs = np.zeros((1, 4), np.float32)
    assert {policy.compute_actions(obs, explore=False)[0][0] for _ in range(20)} == {0}
    # The bias gets 0.25 times the signed root of a normal number, whose mean square is √(2/π).
    drawn = [policy._noisy_forward(True)(obs)[0][0, 1] for _ in range(2000)]
    assert np.mean(np.square(drawn)) == pytest.approx(0.25**2 * math.sqrt(2 / math.pi), rel=0.1)
    assert {policy.action_sampler(True).step(obs)[0][0] for _ in range(20)} == {0, 1}
    gradients, _ = policy.compute_gradients(make_batch(obs=np.ones((4, 4), np.float32)))
    assert all(gradients[name].any() for name in gradients if name.startswith("noise."))


def test_td3_takes_the_lower_target_at_the_targets_clipped_action(framework):
    weights = {"target.policy.head.bias": math.atanh(0.5), "policy.head.bias": math.atanh(-0.25)}
    weights |= {"target.critics.0.head.weight": [0, 4], "target.critics.1.head.bias": 3}
    weights |= {"critics.0.head.weight": [0, 2], "critics.1.head.bias": 1}
    policy = linear(TD3Policy, TORQUE, framework, weights, gamma=0.5, target_noise=0)
    batch = make_batch(actions=[[0.5], [0.25]], terminateds=[False, True])
    # The targets are 1 + 0.5·min(2, 3) and 1. The critics give (1, 0.5) and (1, 1).
    found = statistics(policy, batch)
    assert (found["critic_loss"], found["actor_loss"]) == pytest.approx(((1 + 0.25 + 1) / 2, 0.5))
    policy = linear(
        TD3Policy, TORQUE, framework, weights, gamma=1, target_noise=99, target_noise_clip=0.1
    )
    errors = policy.compute_td_error(
        make_batch(actions=np.zeros((50, 1)), terminateds=[False] * 50)
    )
    assert set(np.round(-errors - 1, 1).astype(float).round(1)) >= {1.6, 2.4}
    assert (abs(errors + 3) < 0.4001).all()


def test_bc_and_marwil_weigh_the_log_probability_of_the_logged_action(framework):
    weights = {"policy.head.bias": np.log([0.25, 0.75])}
    batch = make_batch(actions=[0, 1], value_targets=[3.0, 41.0])
    cloning = statistics(linear(BCPolicy, Discrete(2), framework, weights), batch)["total_loss"]
    assert cloning == pytest.approx(-math.log(0.25 * 0.75) / 2)
    config = {
        "moving_average_sqd_adv_norm_start": 4,
        "moving_average_sqd_adv_norm_update_rate": 0.5,
    }
    policy = linear(
        MARWILPolicy, Discrete(2), framework, weights | {"value.head.bias": 1}, **config
    )
    found = policy.learn_on_batch(batch)["learner_stats"]
    # The advantages are 2 and 40, over a root of 2. The second weight is capped at 20.
    assert found["policy_loss"] == pytest.approx(
        -(math.e * math.log(0.25) + 20 * math.log(0.75)) / 2
    )
    assert found["vf_loss"] == pytest.approx(401)
    assert policy.hyper.value("mean_squared_advantage") == pytest.approx((4 + 802) / 2)


def test_iqls_value_is_the_expectile_and_its_actor_clones_by_advantage(framework):
    weights = {f"target.critics.{i}.head.weight": [0, 0, 1 + i] for i in (0, 1)}
    weights["state_value.head.bias"] = 0.7
    policy = linear(IQLPolicy, Discrete(2), framework, weights, gamma=0.5)
    batch = make_batch(actions=[0, 1], obs=np.zeros((2, 1), np.float32), terminateds=[False, True])
    gradients, info = policy.compute_gradients(batch)
    found = info["learner_stats"]
    assert gradients["state_value.head.bias"] == pytest.approx(0, abs=1e-6)
    assert found["value_loss"] == pytest.approx((0.3 * 0.7**2 + 0.7 * 0.3**2) / 2)
    assert found["actor_loss"] == pytest.approx(math.log(2) * (math.exp(-2.1) + math.exp(0.9)) / 2)
    assert found["critic_loss"] == pytest.approx(1.35**2 + 1)


def test_discrete_cql_penalises_the_soft_maximum(framework):
    weights = {"policy.head.bias": 2 * np.log([1, 3])}
    policy = linear(
        DiscreteCQLPolicy, Discrete(2), framework, weights, temperature=2, dueling=False
    )
    found = statistics(policy, make_batch(actions=[0]))
    assert found["conservative_penalty"] == pytest.approx(5 * 2 * math.log(4))
    assert found["total_loss"] == pytest.approx(found["conservative_penalty"] + 0.5)


def test_cql_has_no_entropy_in_its_target_and_weighs_its_draws_by_their_density(framework):
    weights = {f"{name}critics.{i}.head.bias": 2 for name in ("", "target.") for i in (0, 1)}
    config = {"gamma": 0.5, "num_actions": 1000, "lagrangian": True, "bc_iters": 1}
    policy = linear(CQLPolicy, TORQUE, framework, weights, **config)
    batch = make_batch(actions=np.zeros((8, 1)), terminateds=[False] * 8)
    gradients, info = policy.compute_gradients(batch)
    found = info["learner_stats"]
    assert found["critic_loss"] == 0
    # With a level Q, each of the 3,000 draws estimates the actions' volume, which is 2.
    assert found["conservative_penalty"] == pytest.approx(5 * math.log(3000 * 2), rel=0.01)
    assert gradients["conservatism.log_multiplier"] == pytest.approx(
        5 - found["conservative_penalty"]
    )
    assert found["actor_loss"] == pytest.approx(0.5 * math.log(2 * math.pi) - found["entropy"])
    policy.hyper["lr"] = 0
    policy.learn_on_batch(batch)
    found = statistics(policy, batch)
    assert found["actor_loss"] == pytest.approx(-2 - found["entropy"])
