"""The policy contract, models, distributions, losses, and the policies made of them."""

from rollflow.distributions.base import Distribution
from rollflow.distributions.composite import MultiCategorical
from rollflow.distributions.continuous import DiagGaussian, SquashedGaussian
from rollflow.distributions.custom import register_distribution
from rollflow.distributions.discrete import Bernoulli, Categorical
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import Spanning
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.actor_critic import a2c_loss, ppo_loss
from rollflow.models.custom import register_model
from rollflow.models.layers import SideNetwork
from rollflow.policies import ops
from rollflow.policies.actor_critic import add_advantages
from rollflow.policies.exporting import export_onnx
from rollflow.policies.gradient_policy import GradientPolicy, build_policy_class
from rollflow.policies.methods.a2c import A2CPolicy
from rollflow.policies.methods.appo import APPOPolicy
from rollflow.policies.methods.cppo import CPPOPolicy, cppo_loss
from rollflow.policies.methods.dqn import DQNPolicy, dqn_loss
from rollflow.policies.methods.dual_ppo import DualPPOPolicy
from rollflow.policies.methods.impala import IMPALAPolicy
from rollflow.policies.methods.lookahead import LookaheadPolicy
from rollflow.policies.methods.ppo import PPOPolicy
from rollflow.policies.methods.sac import SACPolicy, sac_loss
from rollflow.policies.methods.vmpo import VMPOPolicy, vmpo_loss
from rollflow.policies.policy import Policy
from rollflow.policies.random_policy import RandomPolicy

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
