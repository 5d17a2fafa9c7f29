"""A curriculum: a lock of 12 digits is learned from its last digit backwards."""

import gymnasium
import numpy as np

from rollflow.algorithms import PPOTrainer, ppo
from rollflow.execution import StandardMetricsReporting, UpdateTask

CODE = [2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 0, 2]


class Lock(gymnasium.Env):
    """A wrong digit ends the episode, and only the last pays. The task is how many are left."""

    observation_space = gymnasium.spaces.Discrete(len(CODE) + 1)
    action_space = gymnasium.spaces.Discrete(4)
    digits = len(CODE)

    def set_task(self, task):
        self.digits = task  # It counts from the next reset on.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = len(CODE) - self.digits
        return np.int64(self.place), {}

    def step(self, action):
        is_right = bool(action == CODE[self.place])
        self.place += is_right
        is_open = self.place == len(CODE)
        return np.int64(self.place), float(is_open), is_open or not is_right, False, {}


def one_more_digit(result, digits):
    return min(digits + 1, len(CODE)) if result["episode_reward_mean"] > 0.7 else digits


def execution_plan(workers, config):
    results = StandardMetricsReporting(ppo.dataflow(workers, config), workers, config)
    return results.for_each(UpdateTask(workers, 1, one_more_digit))


CurriculumTrainer = PPOTrainer.with_updates("Curriculum", execution_plan=execution_plan)
CONFIG = {
    "env": Lock,
    "train_batch_size": 1024,
    "entropy_coeff": 0.02,
    "evaluation_config": {"task": len(CODE)},  # Without this, evaluation follows the curriculum.
}

if __name__ == "__main__":
    with CurriculumTrainer(CONFIG | {"seed": 0}) as trainer:
        for _ in range(100):
            result = trainer.train()
        print(f"Digits: {result['task']}")
        print(f"Mean return: {trainer.evaluate()['evaluation']['episode_reward_mean']:.1f}")
