"""MAPPO (Yu et al. 2022): agents share one policy, whose critic sees the whole state."""

from mpe2.simple_spread.simple_spread import parallel_env

from rollflow.algorithms import PPOTrainer

CONFIG = {
    "env": lambda env_config: parallel_env(),
    "critic_sees_state": True,
    "train_batch_size": 1000,
    "gamma": 0.9,
    "lambda": 0.8,
    "observation_filter": "MeanStdFilter",
    "normalize_rewards": True,
}

if __name__ == "__main__":
    with PPOTrainer(CONFIG | {"seed": 0}) as trainer:
        for _ in range(50):
            trainer.train()
        print(f"Mean return: {trainer.evaluate(50)['evaluation']['episode_reward_mean']:.1f}")
