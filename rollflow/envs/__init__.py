"""Creating, adapting and vectorising environments."""

from rollflow.envs.creation import EnvContext, register_env
from rollflow.envs.diagnostic import CountingEnv, MatchingEnv, SparseGridEnv
from rollflow.envs.multi_agent import MultiAgentEnv
from rollflow.envs.tasks import (
    CartPoleWithoutVelocities,
    CombinationLockEnv,
    CueRecallEnv,
    SpeedLimitEnv,
)
from rollflow.envs.wrappers import WithActionMask

__all__ = [
    "CartPoleWithoutVelocities",
    "CombinationLockEnv",
    "CountingEnv",
    "CueRecallEnv",
    "EnvContext",
    "MatchingEnv",
    "MultiAgentEnv",
    "SparseGridEnv",
    "SpeedLimitEnv",
    "WithActionMask",
    "register_env",
]
