"""The algorithms. Each is a plan of public operators."""

from rollflow.algorithms.a2c import A2CTrainer
from rollflow.algorithms.a3c import A3CTrainer
from rollflow.algorithms.apex import ApexTrainer
from rollflow.algorithms.appo import APPOTrainer
from rollflow.algorithms.asp import ASPTrainer
from rollflow.algorithms.continuous import ContinuousTrainer
from rollflow.algorithms.cppo import CPPOTrainer
from rollflow.algorithms.ddpg import DDPGTrainer
from rollflow.algorithms.ddppo import DDPPOTrainer
from rollflow.algorithms.dqn import DQNTrainer
from rollflow.algorithms.easgd import EASGDTrainer
from rollflow.algorithms.impala import IMPALATrainer
from rollflow.algorithms.lookahead import LookaheadTrainer
from rollflow.algorithms.offline import (
    BCTrainer,
    CQLTrainer,
    DiscreteCQLTrainer,
    IQLTrainer,
    MARWILTrainer,
)
from rollflow.algorithms.ppo import PPOTrainer
from rollflow.algorithms.sac import SACTrainer
from rollflow.algorithms.td3 import TD3Trainer
from rollflow.algorithms.vmpo import VMPOTrainer

__all__ = [
    "A2CTrainer",
    "A3CTrainer",
    "APPOTrainer",
    "ASPTrainer",
    "ApexTrainer",
    "BCTrainer",
    "CPPOTrainer",
    "CQLTrainer",
    "ContinuousTrainer",
    "DDPGTrainer",
    "DDPPOTrainer",
    "DQNTrainer",
    "DiscreteCQLTrainer",
    "EASGDTrainer",
    "IMPALATrainer",
    "IQLTrainer",
    "LookaheadTrainer",
    "MARWILTrainer",
    "PPOTrainer",
    "SACTrainer",
    "TD3Trainer",
    "VMPOTrainer",
]
