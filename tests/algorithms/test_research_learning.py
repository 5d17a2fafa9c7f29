"""Each research method beside its baseline. With `-s`, these print the rows of the docs' table."""

import gymnasium
import numpy as np
import pytest

from rollflow import Callbacks
from rollflow.algorithms import CPPOTrainer, DQNTrainer, LookaheadTrainer, PPOTrainer, VMPOTrainer
from rollflow.envs import (
    CartPoleWithoutVelocities,
    CombinationLockEnv,
    CueRecallEnv,
    DelayedFineEnv,
    HiddenColoursEnv,
    LeapingEnv,
    SpeedLimitEnv,
)

pytestmark = pytest.mark.learning

SEEDS = [0, 1, 2]
SHORT_ROUNDS = {"train_batch_size": 1024, "num_sgd_iter": 4}
LOCK = {
    **SHORT_ROUNDS,
    "env_config": {"length": 20},
    "entropy_coeff": 0.1,
    "gamma": 0.95,
    "lambda": 0.8,
}
COST_LIMIT = 10


def runs(trainer_class, env, config, steps, goal=np.inf, seeds=SEEDS):
    """Each seed's results, until the goal or the last of the steps."""
    each = []
    for seed in seeds:
        with trainer_class({**config, "seed": seed}, env) as trainer:
            each.append(results := [trainer.train()])
            while results[-1]["timesteps_total"] < steps and not mean(results) >= goal:
                results.append(trainer.train())
    return each


def mean(results):
    return results[-1]["episode_reward_mean"]


def show(name, cells):
    print(f"\n| {name} | {' | '.join(cells)} |")


def last_means(name, each):
    show(name, (f"{mean(r):,.4g} at {r[-1]['timesteps_total']:,}" for r in each))
    return np.array([mean(results) for results in each])


@pytest.mark.parametrize("memory", ["use_lstm", "use_gru", "use_attention"])
def test_each_memory_recalls_the_cue(memory):
    each = runs(PPOTrainer, CueRecallEnv, {**SHORT_ROUNDS, "model": {memory: True}}, 40_000, 0.95)
    assert (last_means(memory, each) >= 0.95).all()


def test_without_memory_it_is_chance():
    config = {**SHORT_ROUNDS, "metrics_num_episodes_for_smoothing": 1000}
    assert last_means("PPO", runs(PPOTrainer, CueRecallEnv, config, 40_000)) == pytest.approx(
        0.5, abs=0.06
    )


def test_an_lstm_balances_without_velocities_and_ppo_alone_does_not():
    def reached(name, model):
        config = {**SHORT_ROUNDS, "model": model}
        return last_means(name, runs(PPOTrainer, CartPoleWithoutVelocities, config, 149_000, 150))

    assert (reached("LSTM", {"use_lstm": True}) >= 150).all()
    assert (reached("PPO", {}) < 70).all()


class CostAsAMetric(Callbacks):
    def on_episode_step(self, episode):
        metrics = episode.custom_metrics
        metrics["cost"] = metrics.get("cost", 0) + episode.last_info["cost"]


def test_cppo_ends_at_its_limit_and_pid_overshoots_less_than_integral_control():
    def final_and_excess(name, trainer_class, **config):
        config |= {"train_batch_size": 1000, "num_envs_per_worker": 10, "num_sgd_iter": 4}
        config |= {"callbacks": CostAsAMetric, "metrics_num_episodes_for_smoothing": 1}
        each = runs(trainer_class, SpeedLimitEnv, config, 100_000)
        costs = np.array([[r["custom_metrics"]["cost_mean"] for r in results] for results in each])
        final, excess = costs[:, -20:].mean(1), np.maximum(costs - COST_LIMIT, 0).sum(1)
        show(
            name,
            (
                f"{a:.1f}, {b:,.0f}, {mean(r):.1f}"
                for a, b, r in zip(final, excess, each, strict=True)
            ),
        )
        return final, excess

    unconstrained, _ = final_and_excess("PPO", PPOTrainer)
    final, excess = final_and_excess("CPPO", CPPOTrainer, cost_limit=COST_LIMIT)
    _, of_integral = final_and_excess("Integral", CPPOTrainer, cost_limit=COST_LIMIT, pid_kp=0)
    final_and_excess("By KL", CPPOTrainer, cost_limit=COST_LIMIT, cost_balance="kl")
    assert (unconstrained > 2 * COST_LIMIT).all()
    assert final == pytest.approx(COST_LIMIT, rel=0.1)
    assert (excess < of_integral).all()


@pytest.mark.parametrize("unit", [1, 1000])
def test_vmpo_balances_in_any_unit_of_reward(unit):
    def env(_):
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: unit * r)

    last_means(f"PPO x{unit}", runs(PPOTrainer, env, SHORT_ROUNDS, 200_000, 400 * unit))
    each = runs(VMPOTrainer, env, {}, 200_000, 400 * unit)
    assert (last_means(f"V-MPO x{unit}", each) >= 400 * unit).all()


def test_vmpo_swings_up():
    last_means(
        "PPO", runs(PPOTrainer, "Pendulum-v1", {**SHORT_ROUNDS, "gamma": 0.9}, 250_000, -300)
    )
    each = runs(VMPOTrainer, "Pendulum-v1", {"gamma": 0.9}, 250_000, -300)
    assert (last_means("V-MPO", each) >= -300).all()


def lock_runs(name, curiosity):
    config = {**LOCK, "curiosity": curiosity, "evaluation_interval": 1, "evaluation_duration": 1}
    each = runs(PPOTrainer, CombinationLockEnv, config, 100_000)
    sampled = np.array([[r["episode_reward_mean"] for r in results] for results in each])
    greedy = np.array(
        [[r["evaluation"]["episode_reward_mean"] for r in results] for results in each]
    )
    figures = zip(
        np.nanmax(sampled, 1), sampled[:, -20:].mean(1), greedy[:, -20:].mean(1), strict=True
    )
    show(name, (", ".join(f"{x:.2f}" for x in seed) for seed in figures))
    return np.nanmax(sampled, 1)


def test_the_lock_stays_shut_to_ppo():
    assert not lock_runs("PPO", None).any()


@pytest.mark.parametrize("kind", ["icm", "micm", "disagreement", "rnd"])
def test_a_bonus_opens_the_lock(kind):
    assert (lock_runs(kind, {"type": kind}) > 0.5).all()


def test_in_the_dual_mode_the_twin_opens_the_lock():
    assert (lock_runs("dual", {"type": "rnd", "dual": True}) > 0.5).all()


def wins(name, with_it, without):
    """Shows each seed's two figures, and returns on how many the first is higher."""
    show(name, (f"{a:.2f} against {b:.2f}" for a, b in zip(with_it, without, strict=True)))
    return np.greater(with_it, without).sum()


def test_ndigo_finds_the_hidden_colours_and_opens_their_lock():
    def final(curiosity):
        config = {**LOCK, "env_config": {}, "entropy_coeff": 0.01, "curiosity": curiosity}
        each = runs(PPOTrainer, HiddenColoursEnv, config, 60_000, seeds=range(5))
        return list(map(mean, each))

    ndigo = {"type": "ndigo", "num_sgd_iter": 8, "prediction_steps": 2, "belief_steps": 2}
    assert wins("NDIGO", final(ndigo), final(None)) >= 4


def test_a_cost_critic_with_a_memory_avoids_a_delayed_fine():
    def room_below_the_limit(has_memory):
        config = {**SHORT_ROUNDS, "lambda": 0.7, "cost_limit": 2, "cost_critic_memory": has_memory}
        config["model"] = {"use_gru": True, "max_seq_len": 12}
        each = runs(CPPOTrainer, DelayedFineEnv, config, 40_000, seeds=range(5))
        return [2 - results[-1]["episode_cost_mean"] for results in each]

    assert wins("Cost memory", room_below_the_limit(True), room_below_the_limit(False)) >= 4


def test_with_many_actions_looking_ahead_beats_dqn():
    def success(trainer_class, config):
        config |= {"gamma": 0.95, "epsilon_timesteps": 4000, "num_workers": 0}
        each = runs(trainer_class, LeapingEnv, config, 3000, seeds=range(5))
        curves = ([[r["timesteps_total"], mean([r])] for r in results] for results in each)
        return [np.interp(3000, *np.transpose(curve)) for curve in curves]

    alike = {"learning_starts": 300, "train_batch_size": 32, "training_intensity": 16}
    alike |= {"target_network_update_freq": 200, "timesteps_per_iteration": 200}
    ahead = success(LookaheadTrainer, {"num_candidates": 32})
    assert wins("Lookahead", ahead, success(DQNTrainer, alike)) >= 4
