"""A centralised critic: each agent acts on its own observation, but is judged on both agents'."""

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rollflow.algorithms import PPOTrainer
from rollflow.batches import SampleBatch, compute_advantages
from rollflow.envs import MultiAgentEnv
from rollflow.policies import PPOPolicy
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
        [(partners_policy, partner)] = other_agent_batches.values()
        batch["partner"] = partner_inputs(partner["obs"], partner["actions"])
        batch["vf_preds"] = self.central_values(batch["obs"], batch["partner"])
        last_value = 0.0
        if not batch["terminateds"][-1]:  # A time limit or the fragment's end cut it short.
            last_value = self.value_after(batch, partners_policy, partner)
        batch["next_vf_preds"] = np.append(batch["vf_preds"][1:], np.float32(last_value))
        batch["advantages"], batch["value_targets"] = compute_advantages(
            batch, self.config["gamma"], self.config["lambda"]
        )
        return batch

    def central_values(self, obs, partner):
        # The learner filters `obs` before the model sees it, and no other column.
        columns = {"obs": self.normalizers.normalize(obs), "partner": partner}
        with self.backend.acting(self.model):
            self.model(self.backend.to_tensors(columns, self.model))
            return self.backend.to_arrays(self.model.value_function())

    def value_after(self, batch, partners_policy, partner):
        """The partner has yet to pick its next key, so this is the mean over its policy."""
        obs, partners_obs = (rows["new_obs"][[-1] * KEYS] for rows in (batch, partner))
        keys = np.arange(KEYS)
        logits, _ = partners_policy.compute_outputs(SampleBatch(obs=partners_obs))
        chances = np.exp(partners_policy.logp_of(logits, keys))
        return chances @ self.central_values(obs, partner_inputs(partners_obs, keys))


def partner_inputs(obs, actions):
    return np.hstack([obs, np.eye(KEYS, dtype=np.float32)[actions]])


CentralCriticTrainer = PPOTrainer.with_updates("CentralCritic", default_policy=CentralCriticPolicy)

if __name__ == "__main__":
    config = {
        "env": TwoLocks,
        "seed": 0,
        "model": {"custom_model": CentralCriticModel},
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
