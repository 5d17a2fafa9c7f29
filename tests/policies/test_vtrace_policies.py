import numpy as np
import pytest

from rollflow.envs import CountingEnv
from rollflow.execution import StandardizeFields
from rollflow.policies import A2CPolicy, APPOPolicy, IMPALAPolicy, PPOPolicy
from tests.helpers import FRAMEWORKS, flat, make_worker, relative_error
from tests.policies.pretend_gpus import pretend_gpus
from tests.policies.test_building import Beta


def gradient(worker, batch):
    return flat(worker.get_policy().compute_gradients(batch)[0])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_on_policy_impala_is_a2c_and_appo_is_ppo(env):
    def made(policy, lambda_):
        return make_worker(env, policy, length=210, **{"lambda": lambda_})

    impala, a2c = made(IMPALAPolicy, 1), made(A2CPolicy, 1)
    assert relative_error(gradient(impala, impala.sample()), gradient(a2c, a2c.sample())) < 1e-4
    appo, ppo = made(APPOPolicy, 0.9), made(PPOPolicy, 0.9)
    expected = gradient(ppo, StandardizeFields(["advantages"])(ppo.sample()))
    assert relative_error(gradient(appo, appo.sample()), expected) < 1e-4


def test_the_targets_come_from_the_learners_weights_at_the_time_of_the_update():
    worker = make_worker(CountingEnv, IMPALAPolicy, length=2, num_envs=1, gamma=0.9)
    policy, batch = worker.get_policy(), worker.sample()
    batch["rewards"], batch["action_logp"] = np.array([1.0, 2]), np.log([0.25, 1.0])
    policy.load_batch_into_buffer(batch)
    weights = {name: 0 * weight for name, weight in policy.get_weights().items()}
    policy.set_weights(weights | {"value.head.bias": np.array([3.0])})  # So V is 3, and π is ½.
    statistics = policy.learn_epochs(1, 0)["learner_stats"]
    last = 0.5 * (2 + 0.9 * 3 - 3)
    first = 1 + 0.9 * (3 + last) - 3
    assert statistics["policy_loss"] == pytest.approx(np.log(2) * (first + last) / 2)
    assert statistics["vf_loss"] == pytest.approx((first**2 + last**2) / 4)
    assert "advantages" not in batch


@pytest.mark.parametrize("policy_class", [IMPALAPolicy, APPOPolicy])
def test_off_policy_every_framework_and_tower_count_gives_the_same_update(policy_class):
    sampler = make_worker(policy=policy_class, length=33)
    batches = sampler.sample(), sampler.sample()
    for _ in range(10):
        sampler.learn_on_batch(batches[0])
    state, results = sampler.get_policy().get_state(), []
    cases = [(f, n, False) for f in FRAMEWORKS for n in (0, 3)] + [("tf2", 0, True)]
    for framework, towers, compile in cases:
        settings = {"framework": framework, "num_gpus": towers, "compile": compile}
        policy = make_worker(policy=policy_class, _fake_gpus=True, **settings).get_policy()
        policy.set_state(state)
        results.append([policy.compute_gradients(batch) for batch in batches][-1])
    (expected, known), *others = results
    for actual, info in others:
        for network in ("policy", "value"):
            assert relative_error(flat(actual, network), flat(expected, network)) < 1e-4
        assert info["learner_stats"] == pytest.approx(known["learner_stats"], rel=1e-4, abs=1e-6)


def test_on_gpus_the_observations_still_cross_once(monkeypatch):
    with pretend_gpus(monkeypatch, 2) as record:
        worker = make_worker(policy=IMPALAPolicy, length=25, num_gpus=2)
        for _ in range(2):
            batch = worker.sample()
            record.uploads.clear()
            worker.learn_on_batch(batch)
    assert [gpu for gpu, shape, _ in record.uploads if shape == (50, 4)] == [0, 1]


def test_a_users_distribution_gives_the_ratios():
    worker = make_worker("Pendulum-v1", IMPALAPolicy, model={"custom_action_dist": Beta})
    policy, batch = worker.get_policy(), worker.sample()
    logp = policy.logp_of(batch["action_dist_inputs"], batch["actions"])
    np.testing.assert_allclose(logp, batch["action_logp"], atol=1e-6)
    assert np.isfinite(policy.learn_on_batch(batch)["learner_stats"]["total_loss"])
