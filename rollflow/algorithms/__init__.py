"""The algorithms. Each is a plan of public operators."""

from rollflow.algorithms.a2c import A2CTrainer
from rollflow.algorithms.a3c import A3CTrainer
from rollflow.algorithms.appo import APPOTrainer
from rollflow.algorithms.asp import ASPTrainer
from rollflow.algorithms.ddppo import DDPPOTrainer
from rollflow.algorithms.easgd import EASGDTrainer
from rollflow.algorithms.impala import IMPALATrainer
from rollflow.algorithms.ppo import PPOTrainer
from rollflow.policies import A2CPolicy, APPOPolicy, IMPALAPolicy, PPOPolicy

__all__ = [
    "A2CPolicy",
    "A2CTrainer",
    "A3CTrainer",
    "APPOPolicy",
    "APPOTrainer",
    "ASPTrainer",
    "DDPPOTrainer",
    "EASGDTrainer",
    "IMPALAPolicy",
    "IMPALATrainer",
    "PPOPolicy",
    "PPOTrainer",
]
