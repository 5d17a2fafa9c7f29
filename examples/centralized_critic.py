"""A centralised critic: each agent acts on its own observation, but is judged on both agents'."""

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rollflow.algorithms import PPOTrainer
from rollflow.envs import MultiAgentEnv
from rollflow.policies import PPOPolicy, add_advantages
from rollflow.policies.torch import TorchModel

KEYS = 3


class TwoLocks(MultiAgentEnv):
    """Each agent sees its own lock and picks a key. The team scores when both locks open."""

    possible_agents = ("left", "right")
    observation_space = spaces.Box(0, 1, (KEYS,))
    action_space = spaces.Discrete(KEYS)
    rounds = 10

    def reset(self, *, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.round = 0
        return self.new_locks(), {}

    def new_locks(self):
        self.locks = {agent: self.rng.integers(KEYS) for agent in self.possible_agents}
        return {agent: np.eye(KEYS, dtype=np.float32)[lock] for agent, lock in self.locks.items()}

    def step(self, actions):
        self.round += 1
        rewards = dict.fromkeys(actions, (actions == self.locks) / (2 * self.rounds))
        return self.new_locks(), rewards, {"__all__": self.round == self.rounds}, {}, {}


class CentralCriticModel(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.actor = nn.Linear(KEYS, self.num_outputs)
        self.critic = nn.Sequential(nn.Linear(3 * KEYS, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, batch):
        obs = batch["obs_flat"]
        # An agent that is acting knows nothing of its partner. Postprocessing adds that.
        self.seen = obs, batch.get("partner", obs.new_zeros(len(obs), 2 * KEYS))
        return self.actor(obs), []

    def value_function(self):
        return self.critic(torch.cat(self.seen, dim=1))[:, 0]


class CentralCriticPolicy(PPOPolicy):
    def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
        [(_, partner)] = other_agent_batches.values()
        actions = np.eye(KEYS, dtype=np.float32)[partner["actions"]]
        batch["partner"] = np.hstack([partner["obs"], actions])
        with torch.no_grad():
            self.model({name: torch.tensor(batch[name]) for name in ("obs", "partner")})
            batch["vf_preds"] = self.model.value_function().numpy()
        return add_advantages(self, batch)


CentralCriticTrainer = PPOTrainer.with_updates("CentralCritic", default_policy=CentralCriticPolicy)

if __name__ == "__main__":
    config = {
        "env": TwoLocks,
        "seed": 0,
        "model": {"custom_model": CentralCriticModel},
        # Whole episodes need no bootstrap, for which the partner's next action would be missing.
        "batch_mode": "complete_episodes",
        "train_batch_size": 400,
        "gamma": 0.5,
        "lr": 0.02,
        "num_threads": 1,
    }
    with CentralCriticTrainer(config) as trainer:
        for _ in range(4):
            trainer.train()
        result = trainer.evaluate()["evaluation"]
    print(f"Mean return: {result['episode_reward_mean']:.2f}")
