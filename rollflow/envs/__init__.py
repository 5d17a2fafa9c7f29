"""Creating, adapting and vectorising environments."""

from rollflow.envs.creation import EnvContext, register_env
from rollflow.envs.diagnostic import CountingEnv, MatchingEnv, SparseGridEnv
from rollflow.envs.external import EpisodeError, ExternalEnv, ExternalMultiAgentEnv
from rollflow.envs.multi_agent import MultiAgentEnv
from rollflow.envs.policy_client import PolicyClient
from rollflow.envs.policy_server import PolicyServer
from rollflow.envs.tasks import (
    BitFlippingEnv,
    CartPoleWithoutVelocities,
    CombinationLockEnv,
    CueRecallEnv,
    DelayedFineEnv,
    HiddenColoursEnv,
    LeapingEnv,
    SpeedLimitEnv,
)
from rollflow.envs.wrappers import WithActionMask

__all__ = [
    "BitFlippingEnv",
    "CartPoleWithoutVelocities",
    "CombinationLockEnv",
    "CountingEnv",
    "CueRecallEnv",
    "DelayedFineEnv",
    "EnvContext",
    "EpisodeError",
    "ExternalEnv",
    "ExternalMultiAgentEnv",
    "HiddenColoursEnv",
    "LeapingEnv",
    "MatchingEnv",
    "MultiAgentEnv",
    "PolicyClient",
    "PolicyServer",
    "SparseGridEnv",
    "SpeedLimitEnv",
    "WithActionMask",
    "register_env",
]
