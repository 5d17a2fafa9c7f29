import numpy as np
import pytest

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.policies import A2CPolicy, PPOPolicy
from tests.helpers import FRAMEWORKS, flat, make_worker


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("policy_class", [PPOPolicy, A2CPolicy])
def test_a_separate_value_optimizer_has_its_own_rate_clip_and_norm(policy_class, framework):
    config = {
        "framework": framework,
        "lr": 1e-3,
        "vf_lr": 1e-2,
        "grad_clip": 1e-3,
        "adam_epsilon": 1e-12,
    }
    worker = make_worker(policy=policy_class, **config)
    policy, batch = worker.get_policy(), worker.sample()
    gradients, before = policy.compute_gradients(batch)[0], policy.get_weights()
    statistics = policy.learn_on_batch(batch)["learner_stats"]
    means, after = policy.learner.get_state()["optimizer"]["mean"], policy.get_weights()
    for part, name, rate in (
        ("policy.", "ungrouped_grad_gnorm", 1e-3),
        ("value.", "vf_grad_gnorm", 1e-2),
    ):
        assert statistics[name] == pytest.approx(np.linalg.norm(flat(gradients, part)), rel=1e-4)
        assert np.linalg.norm(flat(means, part)) == pytest.approx(0.1 * 1e-3, rel=1e-3)
        assert np.abs(flat(after, part) - flat(before, part)).max() == pytest.approx(rate, rel=1e-3)


def test_it_needs_weights_of_its_own():
    with pytest.raises(ConfigError, match="no weights in common"):
        make_worker(vf_lr=1e-3, model={"vf_share_layers": True})
    with pytest.raises(ConfigError, match="critic"):
        make_worker(vf_lr=1e-3, vf_weights=["value.", "critic"])
    with pytest.raises(ConfigError, match="none for the policy"):
        make_worker(vf_lr=1e-3, vf_weights=[""])
    with pytest.raises(ConfigError, match="without 'vf_lr'"):
        make_worker(vf_weights=["value.head"])


def test_iteration_k_of_n_scales_the_rate_and_the_clip_alike():
    falling = {"type": "linear", "total_steps": 4 * 64}
    config = {"train_batch_size": 64, "lr_schedule": falling, "clip_param_schedule": falling}
    with PPOTrainer({**config, "num_sgd_iter": 1}, "CartPole-v1") as trainer:
        for k in range(4):
            statistics = trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
            shares = statistics["cur_lr"] / 1e-3, statistics["cur_clip_param"] / 0.2
            assert shares == pytest.approx((1 - k / 4,) * 2)


def test_perplexity_is_how_many_actions_are_in_play():
    worker = make_worker("Acrobot-v1")
    statistics = worker.get_policy().learn_on_batch(worker.sample())["learner_stats"]
    assert statistics["perplexity"] == pytest.approx(3, rel=1e-3)
