import itertools

import gymnasium
import pytest
import ray
from gymnasium.vector import SyncVectorEnv

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer, ppo
from rollflow.execution import StandardMetricsReporting, UpdateTask
from rollflow.testing import stand_in_workers
from tests.helpers import assert_same


class PaysItsTask(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    task = 0

    def set_task(self, task):
        self.task = task
        self.np_random.random()  # So that one call too many would show.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.pay = 0, self.task
        return 0, {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 3
        return 0, is_over * (self.pay + action * self.np_random.random() / 1000), is_over, False, {}


def plan(workers, config):
    results = StandardMetricsReporting(ppo.dataflow(workers, config), workers, config)
    return results.for_each(UpdateTask(workers, 1, lambda result, task: task + 1))


Rising = PPOTrainer.with_updates(execution_plan=plan)
CONFIG = {"env": PaysItsTask, "seed": 0, "train_batch_size": 32, "num_envs_per_worker": 2}
CONFIG |= {"num_sgd_iter": 1, "compile": False, "metrics_num_episodes_for_smoothing": 20}


def score(trainer):
    return round(trainer.evaluate(2)["evaluation"]["episode_reward_mean"])


@pytest.mark.parametrize(
    "env",
    [
        PaysItsTask,
        lambda config: gymnasium.wrappers.TimeLimit(PaysItsTask(), 9),
        lambda config: gymnasium.wrappers.vector.RecordEpisodeStatistics(
            SyncVectorEnv([PaysItsTask] * 2)
        ),
    ],
)
def test_a_task_is_judged_only_by_its_own_episodes(env):
    with Rising(CONFIG | {"env": env}) as trainer:
        results = [trainer.train() for _ in range(12)]
    judged = [one for one, after in itertools.pairwise(results) if after["task"] != one["task"]]
    assert [one["task"] for one in judged][:3] == [1, 2, 3]
    assert all(one["episode_reward_min"] >= one["task"] for one in judged)


def test_evaluation_follows_the_task_unless_it_has_its_own():
    with PPOTrainer(CONFIG) as trainer:
        assert score(trainer) == 0
        trainer.workers.set_task(5)
        assert score(trainer) == 5
        trainer.reset_config({"evaluation_config": {"task": 9}, "num_envs_per_worker": 4})
        assert score(trainer) == 9
        assert trainer.workers.local_worker().foreach_env(lambda env: env.task) == [5] * 4


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_curriculum_resumes_exactly(stop, tmp_path):
    with Rising(CONFIG) as whole, Rising(CONFIG) as resumed:
        for _ in range(stop):
            whole.train()
        whole.save(tmp_path)
        resumed.restore(tmp_path)
        keys = "task", "episode_reward_mean"
        each = [[[*map(one.train().get, keys)] for _ in range(5)] for one in (whole, resumed)]
        assert each[0] == each[1]
        assert_same(resumed.get_weights(), whole.get_weights())


def test_an_environment_that_takes_no_task_is_named():
    with (
        Rising(CONFIG, "CartPole-v1") as trainer,
        pytest.raises(ConfigError, match="CartPoleEnv needs a set_task"),
    ):
        trainer.train()


@pytest.mark.slow
def test_workers_that_come_back_and_new_ones_get_the_task(ray_cluster):
    with PPOTrainer(CONFIG | {"num_workers": 1, "recreate_failed_workers": True}) as trainer:
        trainer.workers.set_task(7)
        ray.kill(trainer.workers.remote_workers()[0], no_restart=False)
        assert trainer.train()["episode_reward_min"] >= 7
        trainer.reset_config({"num_workers": 2})
        assert trainer.train()["episode_reward_min"] >= 7


def test_a_checkpoint_from_before_any_task_returns_the_run_to_its_first(tmp_path):
    with PPOTrainer(CONFIG) as trainer, Rising(CONFIG) as rising:
        trainer.save(tmp_path)
        for one, first in ((trainer, 0), (rising, 1)):
            one.workers.set_task(7)
            one.train()
            one.restore(tmp_path)
            assert (score(one), round(one.train()["episode_reward_mean"])) == (first, first)


class Level:
    def __init__(self, number):
        self.number = number


def test_it_waits_after_a_task_from_elsewhere_and_not_after_an_unchanged_one():
    asked, workers = [], stand_in_workers()
    workers.local_worker().config["metrics_num_episodes_for_smoothing"] = 20
    update = UpdateTask(workers, Level(1), lambda result, task: asked.append(result["n"]) or task)
    for n in range(1, 8):
        if n == 4:
            workers.set_task(Level(2))
        update({"n": n, "episodes_total": 10 * n, "episodes_this_iter": 10, "timesteps_total": n})
    assert asked == [1, 2, 3, 6, 7]
