"""How vector environments differ: Gymnasium's autoreset modes, Isaac Lab and ManiSkill."""

from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from rollflow.core.errors import ConfigError

LAST_OBS_KEYS = "final_obs", "final_observation"
_POLICY_GROUP = "policy"


def is_vector(env: Any) -> bool:
    """Whether it steps many environments at once."""
    return _has_members(env) or _is_isaac_labs(env)


def _has_members(env: Any) -> bool:
    return hasattr(env, "num_envs") and hasattr(env, "single_observation_space")


def _is_isaac_labs(env: Any) -> bool:
    """Isaac Lab's is a single `Env` by its class, and has its observations in groups."""
    if not (isinstance(env, gymnasium.Env) and _has_members(base := env.unwrapped)):
        return False
    space = base.single_observation_space  # type: ignore[attr-defined]
    return isinstance(space, gymnasium.spaces.Dict) and _POLICY_GROUP in space.spaces


class Conventions:
    """A vector environment's spaces, how it resets, and what it tells of its episodes' ends."""

    def __init__(self, env: Any) -> None:
        self._env = env
        is_isaac_labs = _is_isaac_labs(env)
        # Gymnasium's wrappers of single environments do not pass attributes on.
        read = env.get_wrapper_attr if is_isaac_labs else lambda name: getattr(env, name)
        self.num_envs = int(read("num_envs"))
        self.spaces = read("single_observation_space"), read("single_action_space")
        self.mode = _autoreset_mode(env, is_isaac_labs)
        self.resets_in_the_same_step = self.mode is AutoresetMode.SAME_STEP
        settings = getattr(env.unwrapped, "cfg", None) if is_isaac_labs else None
        self.time_limits_terminate = bool(getattr(settings, "is_finite_horizon", False))
        self._needs_last_obs = not is_isaac_labs
        self.loses_rows = self.mode is AutoresetMode.NEXT_STEP or not (
            self._needs_last_obs
            or self.time_limits_terminate
            or getattr(settings, "compute_final_obs", False)
        )
        """Whether a step may give no row."""
        self.policy_obs = [_POLICY_GROUP] if is_isaac_labs else None
        """The keys of an observation that actions may depend on, if others are privileged."""

    def last_obs_in(self, infos: Any) -> Any:
        """Returns the observations from before a step's resets, with an entry for each member.

        Returns None if the info lacks them, or if they are the step's own.
        """
        if not self.resets_in_the_same_step:
            return None
        if not isinstance(infos, dict):  # As Gymnasium's DictInfoToList gives them.
            each = [info.get("final_obs") for info in infos]
            return each if any(one is not None for one in each) else None
        return next((infos[key] for key in LAST_OBS_KEYS if key in infos), None)

    def check_may_lack_last_obs(self) -> None:
        """Call it when an episode has ended without one. Only Isaac Lab's environments may."""
        if self._needs_last_obs:
            raise ConfigError(
                f"{self._env} resets in the same step, so its info must hold each episode's last "
                "observation as 'final_obs'."
            )


def _autoreset_mode(env: Any, is_isaac_labs: bool) -> AutoresetMode:
    # The attribute comes first: making a second vector environment can overwrite `metadata`.
    for holder in (env, getattr(env, "unwrapped", env)):
        if (mode := getattr(holder, "autoreset_mode", None)) is not None:
            return AutoresetMode(mode)
    if "autoreset_mode" in (metadata := getattr(env, "metadata", {})):
        return AutoresetMode(metadata["autoreset_mode"])
    if is_isaac_labs or getattr(env, "auto_reset", None) is True:  # The second is ManiSkill's.
        return AutoresetMode.SAME_STEP
    raise ConfigError(
        f"{env} does not say how it resets. Set its metadata['autoreset_mode'] to a "
        "gymnasium.vector.AutoresetMode."
    )
