import os
import time

import pytest
from ray import tune

from rollflow import ConfigError, WorkerFailedError
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv
from tests.execution.test_aggregation import living
from tests.helpers import assert_same
from tests.training.test_resume import comparable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

SMALL = {"seed": 0, "train_batch_size": 64, "num_sgd_iter": 1, "compile": False}


def test_parallel_evaluation_scores_the_weights_before_the_iteration_and_changes_nothing():
    config = SMALL | {"env": "CartPole-v1", "observation_filter": "MeanStdFilter", "lr": 0.01}
    with PPOTrainer(config) as trainer:
        expected = [(trainer.evaluate(), comparable(trainer.train())) for _ in range(3)]
        state = trainer.get_policy().get_state()
    config |= {"evaluation_num_workers": 1, "evaluation_parallel_to_training": True}
    with PPOTrainer(config | {"evaluation_interval": 1}) as trainer:
        for iteration, (before, _) in enumerate(expected):
            result = trainer.train()
            del before["evaluation"]["episode_rewards"], before["evaluation"]["episode_lengths"]
            assert_same(result["evaluation"], before["evaluation"])
            assert result["latest_evaluation"]["training_iteration"] == iteration
        assert_same(trainer.get_policy().get_state(), state)
    assert living("EvaluationWorker") == 0


class Meeting(CountingEnv):
    """A step of training waits until evaluation has begun, and one of evaluation for training."""

    def __init__(self, config):
        super().__init__()
        self.own, self.other = (config["folder"] / name for name in config["names"])

    def step(self, action):
        self.own.touch()
        deadline = time.monotonic() + 60
        while not self.other.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return super().step(action)


def test_parallel_evaluation_overlaps_training(tmp_path):
    config = SMALL | {"env_config": {"folder": tmp_path, "names": "te"}, "evaluation_interval": 1}
    config |= {"evaluation_num_workers": 1, "evaluation_parallel_to_training": True}
    config["evaluation_config"] = {"env_config": {"names": "et"}}
    with PPOTrainer(config, Meeting) as trainer:
        assert trainer.train()["evaluation"]["episodes_this_iter"] == 10


class Ordered(CountingEnv):
    """An episode lasts as long as the worker's index. Number 2 does once what a file says."""

    def __init__(self, config):
        super().__init__({"length": config.worker_index or 1})
        self.orders = config["orders"] if config.worker_index == 2 else None

    def step(self, action):
        if self.orders and self.orders.exists():
            order = self.orders.read_text()
            self.orders.unlink()
            if order == "die":
                os._exit(1)
            time.sleep({"hang": 600}[order])
        return super().step(action)


def test_workers_share_the_episodes_and_a_failed_ones_share_is_played_again(tmp_path, caplog):
    orders = tmp_path / "orders"
    config = SMALL | {"env_config": {"orders": orders}, "evaluation_num_workers": 2}
    config |= {"recreate_failed_workers": True, "worker_timeout_s": 10}
    with PPOTrainer(config, Ordered) as trainer:
        scores = trainer.evaluate(5)["evaluation"]
        assert (scores["episodes_this_iter"], scores["episode_len_mean"]) == (5, 7 / 5)
        assert trainer.evaluate(1)["evaluation"]["episodes_this_iter"] == 1
        for order in ("die", "hang", "raise"):
            orders.write_text(order)
            assert_same(trainer.evaluate(5)["evaluation"], scores)
    said = [record.message.split(":")[0] for record in caplog.records if record.name == "rollflow"]
    assert [message.split(maxsplit=3)[3] for message in said] == [
        "died",
        "hung",
        "raised while sampling",
    ]


def test_otherwise_the_error_names_the_worker(tmp_path):
    config = SMALL | {"env_config": {"orders": tmp_path / "orders"}, "evaluation_num_workers": 2}
    with PPOTrainer(config, Ordered) as trainer:
        (tmp_path / "orders").write_text("die")
        with pytest.raises(WorkerFailedError, match="Evaluation worker 2 died"):
            trainer.evaluate()
        assert trainer.train()["timesteps_total"] == 64


class Slow(CountingEnv):
    def step(self, action):
        time.sleep(0.25)
        return super().step(action)


def test_an_evaluation_that_outlasts_the_timeout_is_no_hang_and_a_new_config_keeps_the_actors():
    config = SMALL | {"evaluation_num_workers": 1, "worker_timeout_s": 6, "num_envs_per_worker": 1}
    with PPOTrainer(config | {"env_config": {"length": 36}}, Slow) as trainer:
        actors = trainer.evaluation_workers.actors
        trainer.config["lr"] = 0.1
        assert trainer.evaluate(1)["evaluation"]["episode_len_mean"] == 36
        assert trainer.evaluation_workers.actors == actors


def test_a_trial_reserves_its_evaluation_workers(tmp_path):
    config = SMALL | {"env": CountingEnv, "evaluation_num_workers": 1, "evaluation_interval": 1}
    assert PPOTrainer.default_resource_request(config).required_resources == {"CPU": 2}
    stop = {"training_iteration": 1}
    analysis = tune.run(PPOTrainer, config=config, stop=stop, storage_path=str(tmp_path), verbose=0)
    assert analysis.trials[0].last_result["evaluation"]["episode_reward_mean"] == 6


def test_parallel_evaluation_without_workers_is_refused():
    with pytest.raises(ConfigError, match="needs 'evaluation_num_workers'"):
        PPOTrainer({"evaluation_parallel_to_training": True}, CountingEnv)
