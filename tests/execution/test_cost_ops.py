import numpy as np
import pytest
import torch

from rollflow import ConfigError
from rollflow.algorithms import CPPOTrainer
from rollflow.envs import CountingEnv, SpeedLimitEnv
from rollflow.execution import BalanceCostAndReward, PIDController, UpdateCostMultiplier
from rollflow.policies import CPPOPolicy, PPOPolicy, ppo_loss
from rollflow.testing import metrics_context
from rollflow.workers import WorkerSet
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error
from tests.many_agents import Relay

P = "default_policy"
SMALL = {"fcnet_hiddens": [8]}


def workers_and_batch(policy=CPPOPolicy, **config):
    worker = make_worker(SpeedLimitEnv, policy, 60, **{"model": SMALL, "compile": False, **config})
    return WorkerSet(worker), worker.get_policy(), worker.sample()


def test_the_controllers_worked_numbers():
    pid = PIDController(25, kp=1, ki=0.1, kd=0.5)
    assert [pid(cost) for cost in (30, 20, 28)] == pytest.approx([5.5, 0, 7.3])


def test_smoothing_and_delay_with_no_kick_at_the_start():
    pid = PIDController(0, kp=0, ki=0, kd=1, delay=2, smoothing=0.95)
    assert [pid(cost) for cost in (100, 120, 121, 102)] == pytest.approx([0, 1, 2, 1])
    assert PIDController(10, kp=1, ki=0, smoothing=0.95)(30) == pytest.approx(1)


@pytest.mark.parametrize(("form", "largest"), [("convex", 1), ("plain", 100)])
def test_the_multiplier_and_its_integral_are_capped(form, largest):
    workers, policy, batch = workers_and_batch(cost_objective=form)
    update = UpdateCostMultiplier(workers, -1e6)
    update(batch)
    assert policy.hyper.value("cost_multiplier") == update.controllers[P].i == largest


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("form", "multiplier", "of_reward", "of_cost"),
    [
        ("normalized", 0, 1, 0),
        ("normalized", 3, 1 / 4, 6 / 4),
        ("convex", 0.25, 0.75, 0.5),
        ("plain", 3, 1, 6),
    ],
)
def test_each_objective(framework, form, multiplier, of_reward, of_cost):
    config = {"vf_loss_coeff": 0, "cost_vf_loss_coeff": 0, "cost_objective": form}
    _, policy, batch = workers_and_batch(framework=framework, **config)
    policy.hyper["cost_multiplier"], policy.hyper["cost_balance"] = multiplier, 2
    ratios = np.resize([0.5, 1, 1.5], batch.count)
    batch["action_logp"] = batch["action_logp"] - np.log(ratios)
    both = np.stack([ratios, ratios.clip(0.8, 1.2)])
    reward, cost = (
        -(both * batch["advantages"]).min(0).mean(),
        (both * batch["cost_advantages"]).max(0).mean(),
    )
    loss = policy.compute_gradients(batch)[1]["learner_stats"]["total_loss"]
    assert loss == pytest.approx(of_reward * reward + of_cost * cost, rel=1e-4)


def test_with_no_multiplier_the_policy_gets_ppos_gradient():
    (_, ours, batch), (_, ppo, _) = (
        workers_and_batch(num_gpus=2, _fake_gpus=True),
        workers_and_batch(PPOPolicy),
    )
    gradients = [flat(policy.compute_gradients(batch)[0], "policy.") for policy in (ours, ppo)]
    assert relative_error(*gradients) < 1e-5


OwnAdam = CPPOPolicy.with_updates(optimizer_fn=lambda p, _: torch.optim.Adam(p.model.parameters()))


@pytest.mark.parametrize("by", ["gradient", "kl"])
@pytest.mark.parametrize(
    "config", [{}, {"framework": "tf2"}, {"policy": OwnAdam}, {"model": {**SMALL, "use_gru": True}}]
)
def test_opposite_advantages_balance_at_1_and_the_probes_leave_no_trace(by, config):
    workers, policy, batch = workers_and_batch(**config)
    policy.learn_on_batch(batch)
    batch["cost_advantages"] = -batch["advantages"]
    before = policy.get_state()
    with metrics_context() as metrics:
        BalanceCostAndReward(workers, by, 64)(batch)
    assert metrics.info["balance"][P]["raw"] == pytest.approx(1, rel=1e-4)
    assert metrics.info["balance"][P]["reward"] > 0
    assert_same(policy.get_state(), before)


@pytest.mark.parametrize(("factor", "beta"), [(4, 0.9 + 0.4), (1000, 0.9 + 1), (1e-3, 0.9 + 0.01)])
def test_balancing_divides_unclipped_norms(factor, beta):
    workers, policy, batch = workers_and_batch(grad_clip=1e-6)
    batch["cost_advantages"] = -batch["advantages"] / factor
    BalanceCostAndReward(workers)(batch)
    assert policy.hyper.value("cost_balance") == pytest.approx(beta, rel=1e-4)


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_an_episodes_cost_spans_batches_counts_on_the_last_row_and_is_not_scaled_in_place(length):
    worker = make_worker(
        CountingEnv, CPPOPolicy, length, cost_key="step", model={**SMALL, "use_gru": length == 3}
    )
    update = UpdateCostMultiplier(WorkerSet(worker), cost_limit=2, kp=1, ki=0)
    with metrics_context() as metrics:
        for _ in range(-(-3 // length)):
            batch = update(worker.sample())
    assert metrics.info["episode_cost_mean"] == 1 + 2 + 3
    assert worker.get_policy().hyper.value("cost_multiplier") == pytest.approx((6 - 2) / 10)
    assert_same(batch["costs"], batch["rewards"])
    assert "infos" not in batch


def test_the_cost_critic_bootstraps_at_a_time_limit():
    config = {"cost_key": "step", "gamma": 0.5, "env_config": {"length": 1, "truncate": True}}
    worker = make_worker(CountingEnv, CPPOPolicy, 2, 1, **config)
    batch = worker.sample()
    expected = 1 / 10 + 0.5 * worker.get_policy().compute_cost_values(batch["new_obs"])
    np.testing.assert_allclose(batch["cost_value_targets"], expected, rtol=1e-5)


class CostlyRelay(Relay):
    def step(self, actions):
        return *super().step(actions)[:4], {"a": {"cost": 1}, "b": {"cost": 3}}


def test_costs_between_an_agents_turns_count_once():
    config = {"train_batch_size": 40, "model": SMALL, "num_sgd_iter": 1}
    with CPPOTrainer({**config, "rollout_fragment_length": 3}, CostlyRelay) as trainer:
        assert trainer.train()["episode_cost_mean"] == (5 * 1 + 5 * 3) / 2


def test_a_loss_that_ignores_the_probes_cannot_be_balanced_and_a_full_beta_is_told(caplog):
    workers, _, batch = workers_and_batch(CPPOPolicy.with_updates(loss_fn=ppo_loss))
    with pytest.raises(ConfigError, match="does not heed"):
        BalanceCostAndReward(workers)(batch)
    workers, policy, batch = workers_and_batch()
    batch["advantages"], policy.hyper["cost_balance"] = 1e3 * batch["advantages"], 9
    BalanceCostAndReward(workers)(batch)
    assert "normalize_rewards" in caplog.text


@pytest.mark.parametrize("balance", ["gradient", None])
def test_beta_is_restored_only_while_it_is_balanced(balance, tmp_path):
    config = {"train_batch_size": 64, "model": SMALL, "num_sgd_iter": 1}
    with CPPOTrainer(config, SpeedLimitEnv) as trainer:
        trainer.train()
        trainer.save(tmp_path)
        beta = trainer.get_policy().hyper.value("cost_balance")
    with CPPOTrainer({**config, "cost_balance": balance}, SpeedLimitEnv) as trainer:
        trainer.restore(tmp_path)
        assert beta != 1
        assert trainer.get_policy().hyper.value("cost_balance") == (beta if balance else 1)


def test_an_environment_without_costs_names_the_key():
    with (
        pytest.raises(ConfigError, match=r"info\['cost'\]"),
        CPPOTrainer({}, "CartPole-v1") as trainer,
    ):
        trainer.train()
    with pytest.raises(ConfigError, match="needs a CPPOPolicy"):
        UpdateCostMultiplier(WorkerSet(make_worker()), 1)
