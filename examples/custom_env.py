"""An environment of your own, with a metric of its own, saved and then used without a trainer."""

import tempfile

import gymnasium

from rollflow import Callbacks, load_policy, register_env
from rollflow.algorithms import PPOTrainer


class Corridor(gymnasium.Env):
    """Walk right to the end. Each step costs a little."""

    def __init__(self, config):
        self.length = config.get("length", 8)
        self.observation_space = gymnasium.spaces.Discrete(self.length + 1)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.steps = 0
        return self.position, {}

    def step(self, action):
        self.position = max(0, self.position + (1 if action else -1))
        self.steps += 1
        arrived = self.position == self.length
        return self.position, 1.0 if arrived else -0.01, arrived, self.steps >= 100, {}


class CountDetours(Callbacks):
    def on_episode_end(self, *, episode, env):
        episode.custom_metrics["detours"] = (episode.length - env.position) / 2


register_env("corridor", Corridor)

if __name__ == "__main__":
    config = {"env": "corridor", "env_config": {"length": 10}, "callbacks": CountDetours, "seed": 0}
    with PPOTrainer(config) as trainer, tempfile.TemporaryDirectory() as folder:
        for _ in range(5):
            print(f"Detours: {trainer.train()['custom_metrics']['detours_mean']:.1f}")
        policy = load_policy(trainer.save(folder))
        print(f"First action: {policy.compute_single_action(0, explore=False)[0]}")
        print(f"Mean return: {trainer.evaluate()['evaluation']['episode_reward_mean']:.2f}")
