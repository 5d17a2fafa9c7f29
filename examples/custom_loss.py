"""A loss of your own: advantage-weighted regression (Peng et al. 2019), on fresh batches."""

from rollflow import build_trainer
from rollflow.execution import (
    ParallelRollouts,
    StandardizeFields,
    StandardMetricsReporting,
    TrainOneStep,
)
from rollflow.policies import add_advantages, build_policy_class, ops, pure


@pure
def weighted_regression(policy, model, dist_class, batch):
    distribution = dist_class(model(batch)[0], model)
    weights = ops.minimum(ops.exp(batch["advantages"] / policy.hyper["temperature"]), 20.0)
    policy_loss = -ops.mean(weights * distribution.logp(batch["actions"]))
    vf_loss = ops.mean((model.value_function() - batch["value_targets"]) ** 2)
    return policy_loss + vf_loss, {"policy_loss": policy_loss, "vf_loss": vf_loss}


AWRPolicy = build_policy_class(
    "AWRPolicy",
    "torch",
    loss_fn=weighted_regression,
    postprocess_fn=add_advantages,
    get_default_config=lambda: {"temperature": 1.0, "lambda": 0.95},
    hyper_keys=["temperature"],
)


def execution_plan(workers, config):
    train_op = (
        ParallelRollouts(workers)
        .for_each(StandardizeFields(["advantages"]))
        .for_each(TrainOneStep(workers, num_sgd_iter=8, sgd_minibatch_size=256))
    )
    return StandardMetricsReporting(train_op, workers, config)


AWRTrainer = build_trainer("AWR", default_policy=AWRPolicy, execution_plan=execution_plan)

if __name__ == "__main__":
    with AWRTrainer({"env": "CartPole-v1", "seed": 0}) as trainer:
        for _ in range(10):
            result = trainer.train()
    print(f"Mean return: {result['episode_reward_mean']:.1f}")
