"""The algorithms. Each is a plan of public operators."""

from rollflow.algorithms.a2c import A2CTrainer
from rollflow.algorithms.ddppo import DDPPOTrainer
from rollflow.algorithms.ppo import PPOTrainer
from rollflow.policies import A2CPolicy, PPOPolicy

__all__ = ["A2CPolicy", "A2CTrainer", "DDPPOTrainer", "PPOPolicy", "PPOTrainer"]
