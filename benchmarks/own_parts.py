"""A model and a PPO loss as a user would write them, in plain PyTorch."""

import torch
from torch import nn

from rollflow.policies import PPOPolicy, pure
from rollflow.policies.torch import TorchModel


def tower(inputs, outputs, gain):
    layers = [
        nn.Linear(inputs, 64),
        nn.Tanh(),
        nn.Linear(64, 64),
        nn.Tanh(),
        nn.Linear(64, outputs),
    ]
    for layer, scale in zip(layers[::2], (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class OwnModel(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.actor = tower(self.obs_flat_size, self.num_outputs, gain=0.01)
        self.critic = tower(self.obs_flat_size, 1, gain=1)

    def forward(self, batch):
        self.obs = batch["obs_flat"]
        return self.actor(self.obs), []

    def value_function(self):
        return self.critic(self.obs)[:, 0]


class OwnPolicy(PPOPolicy):
    @pure
    def loss(self, model, dist_class, batch):
        distribution, clip = dist_class(model(batch)[0], model), self.hyper["clip_param"]
        ratios = torch.exp(distribution.logp(batch["actions"]) - batch["action_logp"])
        advantages = batch["advantages"]
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
        errors = nn.functional.mse_loss(model.value_function(), batch["value_targets"])
        entropy = distribution.entropy().mean()
        loss = self.hyper["vf_loss_coeff"] * errors - self.hyper["entropy_coeff"] * entropy
        return loss - gains.mean(), {"vf_loss": errors, "entropy": entropy}
