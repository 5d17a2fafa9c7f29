import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

from rollflow import NonFiniteError
from rollflow.algorithms import VMPOTrainer
from rollflow.policies import DiagGaussian, VMPOPolicy
from rollflow.policies.methods.vmpo import better_half, trust_regions
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error

ADVANTAGES = np.array([-2, -1, 0, np.log(3)], np.float32)


def policy_and_batch(env="CartPole-v1", length=16, **config):
    worker = make_worker(
        env, VMPOPolicy, length, model={"fcnet_hiddens": [8]}, compile=False, **config
    )
    return worker.get_policy(), worker.sample()


def test_the_worked_numbers():
    psi, loss, slope = better_half(ADVANTAGES, eta=1, eps=0.01)
    assert psi == pytest.approx([0, 0, 1 / 4, 3 / 4])
    assert (loss, slope) == pytest.approx((0.7031, -0.1208), abs=1e-4)
    assert better_half(ADVANTAGES * 1e6, 1e-8, 0.01)[0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("towers", [0, 2])
def test_the_learner_has_them_too_though_one_tower_holds_the_whole_better_half(framework, towers):
    config = {"framework": framework, "num_gpus": towers, "_fake_gpus": True, "eps_eta": 0.01}
    policy, batch = policy_and_batch(length=2, **config)
    batch["advantages"] = ADVANTAGES
    gradients, info = policy.compute_gradients(batch)
    statistics = info["learner_stats"]
    assert statistics["eta_loss"] == pytest.approx(0.7031, abs=1e-4)
    assert statistics["policy_loss"] == pytest.approx(-batch["action_logp"][2:] @ [0.25, 0.75])
    assert gradients["multipliers.eta"] == pytest.approx(-0.1208, abs=1e-4)
    assert gradients["multipliers.alpha"] == pytest.approx(0.01, abs=1e-6)


def test_the_gaussians_two_constraints_use_variances():
    def gaussian(mean, std):
        return DiagGaussian(np.array([[mean, np.log(std)]]))

    parts = trust_regions(gaussian(0, 2), gaussian(1, 4))
    assert parts["_mean"] == pytest.approx(1 / 8) == gaussian(0, 2).kl(gaussian(1, 2))
    assert (
        parts["_std"]
        == pytest.approx(np.log(2) + 1 / 8 - 1 / 2)
        == gaussian(0, 2).kl(gaussian(0, 4))
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_multipliers_are_clamped_after_each_step(framework):
    policy, batch = policy_and_batch("Pendulum-v1", framework=framework, multiplier_lr=5, lr=0)
    policy.learn_on_batch(batch)
    assert flat(policy.get_weights(), "multipliers.alpha") == pytest.approx(
        [1e-8] * 2, rel=1e-6, abs=0
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_pop_art_follows_the_returns_and_keeps_every_value(framework):
    policy, batch = policy_and_batch(framework=framework, lr=0, pop_art_rate=0.5)
    first = batch["value_targets"]
    policy.learn_on_batch(batch)
    before = policy.compute_values(batch["obs"])
    batch["value_targets"] = second = 30 * first + 7
    policy.learn_on_batch(batch)
    np.testing.assert_allclose(policy.compute_values(batch["obs"]), before, rtol=1e-4)
    both, weights = np.concatenate([first, second, second]), policy.get_weights()
    assert [weights["pop_art.mean"], weights["pop_art.std"]] == pytest.approx(
        [both.mean(), both.std()]
    )


def test_learning_is_the_same_in_any_unit_of_reward():
    def weights_after_learning(unit):
        def env(_):
            return TransformReward(gymnasium.make("CartPole-v1"), lambda reward: unit * reward)

        with VMPOTrainer({"seed": 0, "train_batch_size": 128}, env) as trainer:
            trainer.train(), trainer.train()
            weights = trainer.get_policy().get_weights()
        return flat({name: w for name, w in weights.items() if "pop_art" not in name})

    expected = weights_after_learning(1)
    assert max(relative_error(weights_after_learning(u), expected) for u in (1e-6, 1e3)) < 1e-4


def test_the_acting_policy_is_fixed_for_all_of_a_batchs_updates():
    with VMPOTrainer({"seed": 0, "train_batch_size": 64, "lr": 0.01}, "CartPole-v1") as trainer:
        statistics = trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
        assert trainer.get_policy().weights_version == 1
        assert trainer.get_policy().learner.get_state()["optimizer"]["steps"] == 4
    assert statistics["kl"] > 1e-5


def test_a_nan_in_a_later_minibatch_undoes_the_earlier_ones():
    policy, batch = policy_and_batch()
    before = policy.get_weights(), policy.learner.get_state()
    batch["obs"][-1] = np.nan
    policy.load_batch_into_buffer(batch)
    with pytest.raises(NonFiniteError, match="'obs'"):
        policy.learn_epochs(1, 8, shuffle=False)
    assert_same((policy.get_weights(), policy.learner.get_state()), before)
