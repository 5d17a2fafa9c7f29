"""A plan of your own: PPO that trains on each batch twice, the second time one batch late."""

from rollflow import SampleBatch, build_trainer
from rollflow.execution import (
    ConcatBatches,
    ParallelRollouts,
    StandardizeFields,
    StandardMetricsReporting,
    TrainOneStep,
)
from rollflow.policies import PPOPolicy


class WithPreviousBatch:
    def __init__(self):
        self.previous = []

    def __call__(self, batch):
        joined, self.previous = SampleBatch.concat_samples([*self.previous, batch]), [batch]
        return joined

    def get_state(self):
        return self.previous

    def set_state(self, state):
        self.previous = state


def execution_plan(workers, config):
    train_op = (
        ParallelRollouts(workers)
        .combine(ConcatBatches(config["train_batch_size"]))
        .for_each(WithPreviousBatch())
        .for_each(StandardizeFields(["advantages"]))
        .for_each(TrainOneStep(workers, None, config["num_sgd_iter"], config["sgd_minibatch_size"]))
    )
    return StandardMetricsReporting(train_op, workers, config)


ReusingPPO = build_trainer(
    "ReusingPPO",
    default_policy=PPOPolicy,
    execution_plan=execution_plan,
    default_config={"num_sgd_iter": 5},
)

if __name__ == "__main__":
    with ReusingPPO({"env": "CartPole-v1", "seed": 0}) as trainer:
        trainer.plan.explain()
        for _ in range(10):
            result = trainer.train()
        print(trainer.plan.profile())
    print(f"Mean return: {result['episode_reward_mean']:.1f}")
