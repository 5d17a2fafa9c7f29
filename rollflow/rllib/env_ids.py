"""The environment ids of RLlib 1.x's time, and today's ids of the same tasks."""

from typing import Any

import gymnasium

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once
from rollflow.envs.creation import ENVS

_MUJOCO = "HalfCheetah Hopper Humanoid HumanoidStandup Swimmer Walker2d Reacher InvertedPendulum"
SAME_TASK = {
    "Pendulum-v0": "Pendulum-v1",
    "FrozenLake-v0": "FrozenLake-v1",
    "FrozenLake8x8-v0": "FrozenLake8x8-v1",
    "CliffWalking-v0": "CliffWalking-v1",
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
    "BipedalWalker-v2": "BipedalWalker-v3",
    "BipedalWalkerHardcore-v2": "BipedalWalkerHardcore-v3",
    **{f"{name}-v{old}": f"{name}-v4" for name in _MUJOCO.split() for old in (2, 3)},
}
ANOTHER_TASK = {
    "Ant-v2": "Ant-v4 leaves out the contact forces",
    "Ant-v3": "Ant-v4 leaves out the contact forces",
    "CarRacing-v0": "CarRacing-v3 ends a lap in another way",
    "Blackjack-v0": "Blackjack-v1 has other rules for a natural",
    "Taxi-v2": "later versions have another map",
}


def todays_id(env: Any) -> Any:
    """Returns the id to use for `env`, with a notice if that is another. Others pass through."""
    if not isinstance(env, str) or ENVS.find(env):
        return env
    if env in ANOTHER_TASK:
        raise ConfigError(
            f"Gymnasium has retired {env}, and {ANOTHER_TASK[env]}. Name that one if it will do."
        )
    today = SAME_TASK.get(env, env)
    if env.endswith("Deterministic-v4"):  # Both come to four frames a step, and no sticky actions.
        today = env.replace("Deterministic", "NoFrameskip")
    if today != env:
        warn_once(f"Gymnasium has retired {env}, so this run uses {today}, which is the same task.")
    elif env not in gymnasium.registry and all(map(str.isidentifier, env.split("."))):
        return ":".join(env.rsplit(".", 1))  # RLlib's way to name a class.
    return today
