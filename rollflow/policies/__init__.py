"""The policy contract, models, distributions, losses, and the policies made of them."""

from rollflow.policies import ops
from rollflow.policies.actor_critic import A2CPolicy, PPOPolicy, add_advantages
from rollflow.policies.backend import register_model
from rollflow.policies.building import build_policy_class
from rollflow.policies.distributions import (
    Bernoulli,
    Categorical,
    DiagGaussian,
    Distribution,
    MultiCategorical,
    SquashedGaussian,
    register_distribution,
)
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.policies.hyper import pure
from rollflow.policies.layers import SideNetwork
from rollflow.policies.lookahead import LookaheadPolicy
from rollflow.policies.losses import a2c_loss, ppo_loss
from rollflow.policies.policy import Policy
from rollflow.policies.q_learning import DQNPolicy, dqn_loss
from rollflow.policies.random_policy import RandomPolicy
from rollflow.policies.soft_actor_critic import SACPolicy, sac_loss
from rollflow.policies.statistics import Spanning
from rollflow.policies.vtrace_policies import APPOPolicy, IMPALAPolicy
from rollflow.policies.weight_groups import WeightGroup

__all__ = [
    "A2CPolicy",
    "APPOPolicy",
    "Bernoulli",
    "Categorical",
    "DQNPolicy",
    "DiagGaussian",
    "Distribution",
    "GradientPolicy",
    "IMPALAPolicy",
    "LookaheadPolicy",
    "MultiCategorical",
    "PPOPolicy",
    "Policy",
    "RandomPolicy",
    "SACPolicy",
    "SideNetwork",
    "Spanning",
    "SquashedGaussian",
    "WeightGroup",
    "a2c_loss",
    "add_advantages",
    "build_policy_class",
    "dqn_loss",
    "ops",
    "ppo_loss",
    "pure",
    "register_distribution",
    "register_model",
    "sac_loss",
]
