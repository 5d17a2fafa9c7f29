"""Handing a task to an environment, through any wrappers around it."""

import copy
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from rollflow.core.errors import ConfigError


def give_task(env: Any, task: Any) -> None:
    """Calls `set_task` on the outermost layer that has it, in each member of a vector."""
    own = getattr(env, "__dict__", {})
    inner = own.get("env", own.get("aec_env"))
    if hasattr(env, "set_task"):
        env.set_task(copy.deepcopy(task))
    elif isinstance(env, AsyncVectorEnv):
        env.call("set_task", task)
    elif isinstance(own.get("envs"), list):
        for member in own["envs"]:
            give_task(member, task)
    elif inner is not None and inner is not env:
        give_task(inner, task)
    else:
        raise ConfigError(f"The run has a task, so {type(env).__name__} needs a set_task method.")
