"""The policy contract, models, distributions, losses, and the policies made of them."""

from rollflow.distributions.base import Distribution
from rollflow.distributions.composite import MultiCategorical
from rollflow.distributions.continuous import Deterministic, DiagGaussian, SquashedGaussian
from rollflow.distributions.custom import register_distribution
from rollflow.distributions.discrete import Bernoulli, Categorical
from rollflow.learning.hyper import pure
from rollflow.learning.objectives import Objective
from rollflow.learning.statistics import Spanning
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.actor_critic import a2c_loss, ppo_loss
from rollflow.losses.values import huber
from rollflow.models.custom import register_model
from rollflow.models.layers import SideNetwork
from rollflow.policies import ops
from rollflow.policies.actor_critic import add_advantages
from rollflow.policies.critics import Critics, QFunction
from rollflow.policies.exploration import (
    ActionNoiseConfig,
    DistributionExploration,
    EpsilonGreedy,
    Exploration,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    RandomWarmUp,
    action_noise,
)
from rollflow.policies.exporting import export_onnx
from rollflow.policies.gradient_policy import GradientPolicy, build_policy_class
from rollflow.policies.methods.a2c import A2CPolicy
from rollflow.policies.methods.appo import APPOPolicy
from rollflow.policies.methods.cppo import CPPOPolicy, cppo_loss
from rollflow.policies.methods.cql import CQLPolicy, DiscreteCQLPolicy
from rollflow.policies.methods.dqn import DQNPolicy, dqn_loss
from rollflow.policies.methods.dual_ppo import DualPPOPolicy
from rollflow.policies.methods.impala import IMPALAPolicy
from rollflow.policies.methods.iql import IQLPolicy
from rollflow.policies.methods.lookahead import LookaheadPolicy
from rollflow.policies.methods.marwil import BCPolicy, MARWILPolicy
from rollflow.policies.methods.ppo import PPOPolicy
from rollflow.policies.methods.sac import SACPolicy, sac_loss
from rollflow.policies.methods.vmpo import VMPOPolicy, vmpo_loss
from rollflow.policies.off_policy import ReplayPolicy, TargetNetwork, bootstrapped, weighted_mean
from rollflow.policies.policy import Policy
from rollflow.policies.random_policy import RandomPolicy

__all__ = [
    "A2CPolicy",
    "APPOPolicy",
    "ActionNoiseConfig",
    "BCPolicy",
    "Bernoulli",
    "CPPOPolicy",
    "CQLPolicy",
    "Categorical",
    "Critics",
    "DQNPolicy",
    "Deterministic",
    "DiagGaussian",
    "DiscreteCQLPolicy",
    "Distribution",
    "DistributionExploration",
    "DualPPOPolicy",
    "EpsilonGreedy",
    "Exploration",
    "GaussianNoise",
    "GradientPolicy",
    "IMPALAPolicy",
    "IQLPolicy",
    "LookaheadPolicy",
    "MARWILPolicy",
    "MultiCategorical",
    "Objective",
    "OrnsteinUhlenbeckNoise",
    "PPOPolicy",
    "Policy",
    "QFunction",
    "RandomPolicy",
    "RandomWarmUp",
    "ReplayPolicy",
    "SACPolicy",
    "SideNetwork",
    "Spanning",
    "SquashedGaussian",
    "TargetNetwork",
    "VMPOPolicy",
    "WeightGroup",
    "a2c_loss",
    "action_noise",
    "add_advantages",
    "bootstrapped",
    "build_policy_class",
    "cppo_loss",
    "dqn_loss",
    "export_onnx",
    "huber",
    "ops",
    "ppo_loss",
    "pure",
    "register_distribution",
    "register_model",
    "sac_loss",
    "vmpo_loss",
    "weighted_mean",
]
