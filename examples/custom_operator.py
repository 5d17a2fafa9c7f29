"""An operator of your own: a bonus for reaching rarely seen states. Its test lies beside it."""

from collections import Counter

import numpy as np

from rollflow.algorithms import PPOTrainer
from rollflow.execution import (
    ComputeAdvantages,
    ParallelRollouts,
    StandardizeFields,
    StandardMetricsReporting,
    TrainOneStep,
    get_shared_metrics,
)


class CountBonus:
    """Adds `scale / sqrt(visits)` to each reward. Observations must be discrete."""

    def __init__(self, scale):
        self.scale = scale
        self.visits = Counter()

    def __call__(self, batch):
        states = batch["new_obs"].tolist()
        self.visits.update(states)
        get_shared_metrics().info["states_seen"] = len(self.visits)
        batch = batch.copy(shallow=True)  # Another branch of the plan may hold the same batch.
        batch["rewards"] = batch["rewards"] + self.scale / np.sqrt([self.visits[s] for s in states])
        return batch

    def get_state(self):
        return dict(self.visits)

    def set_state(self, state):
        self.visits = Counter(state)


def execution_plan(workers, config):
    train_op = (
        ParallelRollouts(workers)
        .for_each(CountBonus(config["bonus_scale"]))
        .for_each(ComputeAdvantages(config["gamma"], config["lambda"]))  # The rewards have changed.
        .for_each(StandardizeFields(["advantages"]))
        .for_each(TrainOneStep(workers, None, config["num_sgd_iter"], config["sgd_minibatch_size"]))
    )
    return StandardMetricsReporting(train_op, workers, config)


CuriousPPO = PPOTrainer.with_updates(
    "CuriousPPO", execution_plan=execution_plan, default_config={"bonus_scale": 0.05}
)

if __name__ == "__main__":
    with CuriousPPO({"env_config": {"is_slippery": False}, "seed": 0}, "FrozenLake-v1") as trainer:
        for _ in range(12):
            result = trainer.train()
    print(f"States seen: {result['info']['states_seen']}")
    print(f"Mean return: {result['episode_reward_mean']:.2f}")
