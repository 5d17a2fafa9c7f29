import numpy as np
import pytest
from gymnasium import spaces

from rollflow import ConfigError
from rollflow.algorithms import A2CTrainer, DQNTrainer, IMPALATrainer, PPOTrainer, VMPOTrainer
from rollflow.batches import compute_advantages
from rollflow.envs import CombinationLockEnv, CountingEnv, MatchingEnv
from rollflow.execution import Curiosity, StandardizeFields
from rollflow.policies import DualPPOPolicy, PPOPolicy
from rollflow.testing import metrics_context
from rollflow.workers import WorkerSet
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error
from tests.many_agents import Relay
from tests.policies.test_memory import masked_cartpole

P = "default_policy"
TYPES = ["icm", "micm", "disagreement", "ndigo", "rnd"]
NARROW = {"feature_size": 4, "hidden_size": 8}
SMALL = {"fcnet_hiddens": [8], "lstm_cell_size": 8}


def curious(kind, env="CartPole-v1", config=None, **settings):
    policy = DualPPOPolicy if settings.get("dual") else PPOPolicy
    worker = make_worker(env, policy, 24, **{"model": SMALL, "compile": False, **(config or {})})
    operator = Curiosity(WorkerSet(worker), kind, **{**NARROW, "normalize": False, **settings})
    return operator, operator.modules[P], worker


def gradients_of(module, observed):
    module.learner.load(observed, 0)
    return module.learner.gradients(0)


def change(holder, function):
    weights = holder.get_weights()
    holder.set_weights({name: function(name, weights) for name in weights})


@pytest.mark.parametrize("kind", TYPES)
def test_the_bonus_reaches_the_advantages_of_a_copy(kind):
    operator, module, worker = curious(kind)
    batch, weights = worker.sample(), flat(module.runner.get_weights())
    before, result = batch.copy(), operator(batch)
    assert_same(dict(batch), dict(before))
    assert result["intrinsic_rewards"].any()
    assert_same(result["rewards"], batch["rewards"] + result["intrinsic_rewards"])
    assert_same(
        (result["advantages"], result["value_targets"]), compute_advantages(result, 0.99, 0.95)
    )
    assert (flat(module.runner.get_weights()) != weights).any()


@pytest.mark.parametrize("kind", TYPES)
def test_both_frameworks_and_two_towers_give_the_same_bonus_and_gradient(kind):
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,)), c=spaces.MultiBinary(2))
    env = (MatchingEnv, {"space": space}) if kind in ("icm", "rnd") else ("CartPole-v1", {})
    settings = {"ndigo": {"prediction_steps": 3, "belief_steps": 2}, "icm": {}, "rnd": {}}.get(
        kind, {"dropout": 0}
    )
    results, batch = [], None
    for config in ({}, {"framework": "tf2"}, {"num_gpus": 2, "_fake_gpus": True}):
        _, module, worker = curious(kind, env[0], {**config, "env_config": env[1]}, **settings)
        observed = module.observe(batch := batch or worker.sample())
        results.append(np.append(module.bonuses(observed), flat(gradients_of(module, observed)[0])))
    assert max(relative_error(other, results[0]) for other in results[1:]) < 1e-4


def test_identical_members_give_no_bonus_and_one_to_five_give_2_5():
    operator, module, worker = curious("disagreement", lr=0)
    change(module.runner, lambda n, w: w[f"member.0{n[8:]}"] if n.startswith("member") else w[n])
    assert operator(worker.sample())["intrinsic_rewards"] == pytest.approx(0, abs=1e-10)
    change(module.runner, lambda n, w: 0 * w[n] + (int(n[7]) + 1 if n[8:] == ".head.bias" else 0))
    assert operator(worker.sample())["intrinsic_rewards"] == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("combine", "expected"), [("mean", {11}), ("variance", {93.5}), ("random", {1, 4, 9, 16, 25})]
)
def test_micm_combines_its_members_errors(combine, expected):
    operator, module, worker = curious("micm", combine=combine)
    change(module.runner, lambda n, w: 0 * w[n] + (int(n[7]) + 1 if n[8:] == ".head.bias" else 0))
    assert set(operator(worker.sample())["intrinsic_rewards"].tolist()) == expected


def test_dropout_is_the_share_that_is_left_out():
    _, module, _ = curious("micm", dropout=0.2)
    kept = [module._forward_loss([np.ones((1, 1))]) for _ in range(2000)]
    assert (np.mean(np.equal(kept, 0)), np.mean(kept)) == pytest.approx((0.2, 1), abs=0.04)


def test_icms_loss_has_its_shares_and_only_the_inverse_model_moves_the_features():
    _, module, worker = curious("icm")
    statistics = gradients_of(module, observed := module.observe(worker.sample()))[1][
        "learner_stats"
    ]
    expected = 0.8 * statistics["inverse_loss"] + 0.2 * statistics["forward_loss"]
    assert statistics["total_loss"] == pytest.approx(expected)
    assert flat(gradients_of(module, observed)[0], "encoder").any()
    assert not flat(gradients_of(curious("icm", forward_share=1)[1], observed)[0], "encoder").any()


@pytest.mark.parametrize("kind", ["icm", "rnd"])
def test_the_models_see_standardised_observations(kind):
    (first, _, worker), (second, _, _) = curious(kind), curious(kind)
    batch = worker.sample()
    scaled = batch.copy()
    scaled["new_obs"], scaled["obs"] = 1000 * batch["new_obs"] + 5, 1000 * batch["obs"] + 5
    np.testing.assert_allclose(
        second(scaled)["intrinsic_rewards"], first(batch)["intrinsic_rewards"], rtol=1e-2
    )


def test_rnd_pays_nothing_at_an_end_or_once_it_predicts_and_its_target_never_moves():
    operator, module, worker = curious("rnd", CountingEnv)
    target, batch = flat(module.runner.get_weights(), "target"), operator(worker.sample())
    assert_same(batch["intrinsic_rewards"] == 0, batch["dones"])
    assert_same(flat(module.runner.get_weights(), "target"), target)
    change(module.runner, lambda n, w: w[n.replace("predictor", "target")])
    assert not operator(worker.sample())["intrinsic_rewards"].any()


def test_a_normalised_bonus_has_returns_with_a_spread_of_one():
    operator, _, worker = curious("rnd", scale=3, normalize=True)
    running, returns = 0, []
    for bonus in operator(worker.sample())["intrinsic_rewards"]:
        returns.append(running := 0.99 * running + bonus)
    assert np.std(returns) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("horizon", [1, 2])
@pytest.mark.parametrize("negative", [False, True])
def test_ndigo_scores_both_beliefs_on_the_observation_that_the_row_reaches(horizon, negative):
    _, module, worker = curious(
        "ndigo",
        CountingEnv,
        {"env_config": {"length": 6}},
        horizon=horizon,
        negative_bonus=negative,
    )
    older = f"ahead.{horizon + 1}.head.bias"
    # It predicts 1, and the newer belief 0.
    change(module.runner, lambda n, w: 0 * w[n] + (n == older))
    batch = worker.sample()
    reached = (observed := module.observe(batch))["next_inputs"][0]
    expected = ((reached - 1) ** 2 - reached**2).mean(1) * (batch["obs"][:, 1] >= horizon)
    assert expected.min() < 0
    expected = expected if negative else expected.clip(0)
    np.testing.assert_allclose(module.bonuses(observed), expected, atol=1e-5)


def test_ndigos_bonus_depends_on_nothing_later_and_on_no_other_episode():
    _, module, worker = curious(
        "ndigo", CountingEnv, {"env_config": {"length": 6}}, negative_bonus=True
    )
    observed = module.observe(worker.sample())
    before = module.bonuses(observed)
    observed["inputs"][0][8] += 1
    assert np.flatnonzero(module.bonuses(observed) != before).tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("env", "memory"), [("CartPole-v1", False), (masked_cartpole, True)])
def test_each_twin_has_its_own_ratio_critic_and_rewards(framework, env, memory):
    config = {"framework": framework, "model": {**SMALL, "use_lstm": memory}, "lr": 0}
    operator, _, worker = curious("rnd", env, config, dual=True)
    policy, batch = worker.get_policy(), worker.sample()
    # The one is computed a step at a time and the other all at once, so they round differently.
    assert batch["twin_vf_preds"] == pytest.approx(batch["vf_preds"], abs=1e-6)
    noise = np.random.default_rng(0)
    change(policy, lambda n, w: w[n] + noise.normal(0, 0.5, w[n].shape) * n.startswith("twin."))
    given = worker.sample()
    batch, both = operator(given), policy.dist_class(given["action_dist_inputs"])
    assert_same((batch["rewards"], batch["advantages"]), (given["rewards"], given["advantages"]))
    expected = compute_advantages(batch, 0.99, 0.95, "intrinsic_rewards", "twin_vf_preds")[1]
    assert_same(batch["twin_value_targets"], expected)
    assert_same(batch["action_logp"], both.twin.logp(batch["actions"]))
    assert batch["action_logp"].min() > -50
    statistics = policy.learn_on_batch(batch)["learner_stats"]
    weights = np.minimum(1, np.exp(both.task.logp(batch["actions"]) - batch["action_logp"]))
    assert weights.min() < 0.99
    assert statistics["policy_loss"] == pytest.approx(
        -(weights * batch["advantages"]).mean(), rel=1e-4
    )
    assert [statistics[k] for k in ("kl", "twin_kl", "twin_policy_loss")] == pytest.approx(
        [0] * 3, abs=1e-5
    )
    gradients = policy.compute_gradients(batch)[0]
    batch["twin_advantages"], batch["twin_value_targets"] = batch["rewards"], batch["rewards"]
    changed = policy.compute_gradients(batch)[0]
    assert {n.startswith("twin.") for n in gradients if (changed[n] != gradients[n]).any()} == {
        True
    }


def test_the_twins_travel_under_one_version_and_the_tasks_policy_acts_at_evaluation():
    (_, _, local), (_, _, remote) = curious("rnd", dual=True), curious("rnd", dual=True)
    biases = {"policy.head.bias": [9, 0], "twin.policy.head.bias": [0, 99]}
    change(local.get_policy(), lambda n, w: biases.get(n, w[n]))
    WorkerSet(local, [remote]).sync_weights()
    assert_same(remote.get_weights(), local.get_weights())
    batch = remote.sample()
    assert set(batch["actions"]) == set(batch["weights_version"]) == {1}
    assert not remote.get_policy().compute_actions(batch["obs"], explore=False)[0].any()


@pytest.mark.parametrize(
    ("trainer_class", "kind", "env"),
    [
        (PPOTrainer, {"type": "rnd", "dual": True}, CombinationLockEnv),
        (PPOTrainer, {"type": "micm"}, Relay),
        (A2CTrainer, {"type": "ndigo", "prediction_steps": 2}, CombinationLockEnv),
        (VMPOTrainer, {"type": "disagreement"}, CombinationLockEnv),
    ],
)
def test_reported_returns_stay_the_tasks_and_a_run_resumes_exactly(
    trainer_class, kind, env, tmp_path
):
    sizes = {"train_batch_size": 128, "num_envs_per_worker": 2, "timesteps_per_iteration": 0}
    config = {"seed": 0, "model": SMALL, "curiosity": {**kind, **NARROW}, **sizes}
    with trainer_class(config, env) as trainer:
        result = trainer.train()
        assert result["episode_reward_max"] == (10 if env is Relay else 0)
        assert result["info"]["curiosity"][P]["intrinsic_reward_mean"]
        trainer.save(tmp_path)
        expected = trainer.train()["info"], trainer.get_weights()
    with trainer_class(config, env) as trainer:
        trainer.restore(tmp_path)
        assert_same((trainer.train()["info"], trainer.get_weights()), expected)


@pytest.mark.parametrize("dual", [False, True])
def test_two_bonuses_add_up(dual):
    (first, _, worker), (second, _, _) = curious("rnd", dual=dual), curious("icm", dual=dual)
    batch, alone = worker.sample(), curious("icm", dual=dual)[0]
    with metrics_context() as metrics:
        both = second(one := first(batch))
    assert_same(
        both["intrinsic_rewards"], one["intrinsic_rewards"] + alone(batch)["intrinsic_rewards"]
    )
    assert metrics.info["curiosity_icm"][P]["extrinsic_reward_mean"] == pytest.approx(1)


def test_advantages_that_were_standardised_still_are():
    standardize, batch = StandardizeFields(["advantages"]), curious("rnd")[2].sample()
    before, after = curious("rnd")[0](standardize(batch)), standardize(curious("rnd")[0](batch))
    np.testing.assert_allclose(before["advantages"], after["advantages"], atol=1e-5)
    batch["advantages"] = np.sign(batch["advantages"])
    with pytest.raises(ConfigError, match="Put it before that operator"):
        curious("rnd")[0](batch)


def test_a_bonus_that_has_been_taken_out_is_no_longer_reported(tmp_path):
    config = {"train_batch_size": 16, "model": SMALL, "num_sgd_iter": 1}
    with PPOTrainer({**config, "curiosity": {"type": "rnd"}}, "CartPole-v1") as trainer:
        trainer.train()
        trainer.save(tmp_path)
    with PPOTrainer(config, "CartPole-v1") as trainer:
        trainer.restore(tmp_path)
        assert "curiosity" not in trainer.train()["info"]


def test_impala_learns_from_the_bonus():
    config = {
        "num_workers": 0,
        "curiosity": {"type": "rnd", "scale": 1e4},
        "timesteps_per_iteration": 0,
    }
    with IMPALATrainer(config, CombinationLockEnv) as trainer:
        assert trainer.train()["info"]["learner"][P]["learner_stats"]["vf_loss"] > 1e3


@pytest.mark.parametrize(
    ("trainer_class", "curiosity", "message"),
    [
        (PPOTrainer, {"type": "rdn"}, "Did you mean 'rnd'"),
        (PPOTrainer, {"type": "rnd", "members": 3}, "Unknown config key 'curiosity.members'"),
        (PPOTrainer, {"type": "ndigo", "horizon": 10}, "must be more than"),
        (A2CTrainer, {"type": "ndigo", "horizon": 16, "prediction_steps": 17}, "fragments have 16"),
        (A2CTrainer, {"type": "rnd", "dual": True}, "Only PPO has a twin"),
        (DQNTrainer, {"type": "rnd"}, "PPO, A2C"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_at_the_start(trainer_class, curiosity, message):
    with pytest.raises(ConfigError, match=message):
        trainer_class({"curiosity": curiosity}, "CartPole-v1")
