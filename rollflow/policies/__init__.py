"""The policy contract, models, distributions, losses, and the policies made of them."""

from rollflow.policies import ops
from rollflow.policies.actor_critic import A2CPolicy, PPOPolicy, add_advantages
from rollflow.policies.backend import register_model
from rollflow.policies.building import build_policy_class
from rollflow.policies.constrained import CPPOPolicy, cppo_loss
from rollflow.policies.distributions import (
    Bernoulli,
    Categorical,
    DiagGaussian,
    Distribution,
    MultiCategorical,
    SquashedGaussian,
    register_distribution,
)
from rollflow.policies.exporting import export_onnx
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
from rollflow.policies.twins import DualPPOPolicy
from rollflow.policies.vmpo import VMPOPolicy, vmpo_loss
from rollflow.policies.vtrace_policies import APPOPolicy, IMPALAPolicy
from rollflow.policies.weight_groups import WeightGroup

__all__ = [
    "A2CPolicy",
    "APPOPolicy",
    "Bernoulli",
    "CPPOPolicy",
    "Categorical",
    "DQNPolicy",
    "DiagGaussian",
    "Distribution",
    "DualPPOPolicy",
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
    "VMPOPolicy",
    "WeightGroup",
    "a2c_loss",
    "add_advantages",
    "build_policy_class",
    "cppo_loss",
    "dqn_loss",
    "export_onnx",
    "ops",
    "ppo_loss",
    "pure",
    "register_distribution",
    "register_model",
    "sac_loss",
    "vmpo_loss",
]
