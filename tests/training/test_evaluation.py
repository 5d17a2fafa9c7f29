import math

import pytest
from gymnasium.vector import SyncVectorEnv

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.training import evaluation
from rollflow.workers import get_global_worker
from tests.helpers import assert_same
from tests.training.test_resume import Counting, Dropping, Noisy, comparable


def test_evaluating_never_changes_training():
    config = {"env": Noisy, "seed": 0, "train_batch_size": 64, "callbacks": Counting}
    config |= {"observation_filter": "MeanStdFilter", "normalize_rewards": True}
    config |= {"model": {"custom_model": Dropping}, "evaluation_config": {"explore": True}}

    def run(evaluating):
        with PPOTrainer(config) as trainer:
            for _ in range(3):
                result = trainer.train()
                if evaluating:
                    assert trainer.evaluate()["evaluation"]["custom_metrics"]["steps_mean"] == 3
                    assert get_global_worker() is trainer.workers.local_worker()
            return comparable(result), trainer.get_policy().get_state()

    assert_same(run(evaluating=True), run(evaluating=False))


def test_only_an_evaluated_iteration_has_a_score_and_the_latest_says_whose_it_is():
    config = {"evaluation_interval": 2, "evaluation_duration": 3, "train_batch_size": 64}
    config["evaluation_config"] = {"env_config": {"length": 4}}
    with PPOTrainer(config, CountingEnv) as trainer:
        first, second, third = (trainer.train() for _ in range(3))
    assert math.isnan(first["evaluation"]["episode_reward_mean"])
    assert (second["evaluation"]["episode_reward_mean"], second["episode_reward_mean"]) == (10, 6)
    assert [r["evaluation"]["episodes_this_iter"] for r in (first, second, third)] == [0, 3, 0]
    assert math.isnan(third["evaluation"]["episode_reward_mean"])
    when = {"training_iteration": 2, "episodes_total": 3}
    assert third["latest_evaluation"] == second["evaluation"] | when


def test_evaluation_plays_the_trained_policy_greedily():
    with PPOTrainer({"seed": 0, "observation_filter": "MeanStdFilter"}, "CartPole-v1") as trainer:
        for _ in range(5):
            result = trainer.train()
        assert trainer.evaluate() == trainer.evaluate()
        assert (
            trainer.evaluate()["evaluation"]["episode_reward_mean"]
            > 1.5 * result["episode_reward_mean"]
        )


def test_short_episodes_are_not_favoured():
    def uneven(_):
        return SyncVectorEnv([lambda n=n: CountingEnv({"length": n}) for n in (1, 41)])

    with PPOTrainer(env=uneven) as trainer:
        assert trainer.evaluate(4)["evaluation"]["episode_len_mean"] == 21


def test_an_endless_episode_does_not_hang(monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 100)
    with PPOTrainer({"env_config": {"length": 10**9}}, CountingEnv) as trainer:
        assert trainer.evaluate()["evaluation"]["episodes_cut_short"] == 10


def test_a_key_that_evaluation_would_ignore_is_refused():
    with pytest.raises(ConfigError, match="only 'env_config', 'explore' and 'task'"):
        PPOTrainer({"evaluation_config": {"lr": 1}}, CountingEnv)
