"""Fine-tuning: a CartPole policy moves to a cart with a third action, and keeps its first layer."""

import tempfile

import gymnasium

from rollflow.algorithms import PPOTrainer


class MayCoast(gymnasium.Wrapper):
    """CartPole, in which the action 2 does not push."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.action_space = gymnasium.spaces.Discrete(3)

    def step(self, action):
        self.unwrapped.force_mag = 0.0 if action == 2 else 10.0
        return self.env.step(action % 2)


if __name__ == "__main__":
    shared = {"seed": 0, "observation_filter": "MeanStdFilter"}
    with tempfile.TemporaryDirectory() as folder:
        with PPOTrainer(shared, "CartPole-v1") as trainer:
            for _ in range(8):
                trainer.train()
            trainer.save(folder)
        tuning = {
            "init_checkpoint": folder,
            "frozen_weights": ["policy.hidden.0."],
            "freeze_filter": True,
        }
        with PPOTrainer(shared | tuning, MayCoast) as trainer:
            print(f"Fresh: {trainer.fresh_weights['default_policy']}")
            for _ in range(8):
                result = trainer.train()
    print(f"Mean return: {result['episode_reward_mean']:.1f}")
