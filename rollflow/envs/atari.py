"""Atari games by any of ale-py's ids, with the usual preprocessing."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollflow.core.errors import ConfigError

_CLASSIC_ID = re.compile(r"([A-Za-z0-9]+?)(?:NoFrameskip)?-v[04]")
_USUAL_FRAME_SKIP = 4
_USUAL_STACK = 4


def is_ale_id(name: str) -> bool:
    """Returns whether ale-py registers `name`. This may import ale-py, to learn its classic ids."""
    if (classic := _CLASSIC_ID.fullmatch(name)) is None:
        return name.startswith("ALE/")
    if name not in gymnasium.registry:
        with contextlib.suppress(ImportError):
            import ale_py  # noqa: F401
    if (spec := gymnasium.registry.get(name)) is None:
        return "NoFrameskip" in name  # So that the error says to install ale-py.
    game = str(spec.kwargs.get("game")).replace("_", "")
    return spec.entry_point == "ale_py.env:AtariEnv" and game == classic[1].lower()


def make_atari(spec: EnvSpec, num_envs: int, /, **changes: Any) -> Any:
    """Returns a vector environment for the game, or a single one if the frame skip is random."""
    from ale_py import AtariVectorEnv

    # Rewards are clipped later, by `clip_rewards`, so that reported returns are the game's score.
    settings = {**spec.kwargs, "reward_clipping": False, "autoreset_mode": "SameStep"}
    if "NoFrameskip" in spec.name:  # These ids leave the skipping to the preprocessing.
        settings["frameskip"] = _USUAL_FRAME_SKIP
    settings |= changes
    if not isinstance(skip := settings["frameskip"], tuple | list):
        return AtariVectorEnv(**{"num_envs": num_envs, **settings})
    if len(skip) != 2 or not 0 < skip[0] < skip[1]:
        raise ConfigError(f"A random 'frameskip' is (fewest, most + 1), not {skip}.")
    frames = AtariVectorEnv(num_envs=1, **settings | {"frameskip": 1, "stack_num": 1})
    env = RandomFrameSkip(frames, skip, settings.get("maxpool", True))
    return gymnasium.wrappers.FrameStackObservation(env, settings.get("stack_num", _USUAL_STACK))


class RandomFrameSkip(gymnasium.Env):
    """Repeats each action a random number of times, which ale-py's vector environment cannot.

    `frames` is that environment with one member, which skips no frame and resets in the same step.
    """

    def __init__(self, frames: Any, skip: Sequence[int], maxpool: bool) -> None:
        self._frames, self._skip, self._pooled = frames, skip, 2 if maxpool else 1
        shape = frames.single_observation_space.shape[1:]
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = frames.single_action_space
        self._next_episode: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        first, self._next_episode = self._next_episode, None
        if first is None or seed is not None:
            first = self._frames.reset(seed=seed)[0]
        return first[0, 0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        seen, total = [], 0.0
        for _ in range(self.np_random.integers(self._skip[0], self._skip[1])):
            obs, rewards, [terminated], [truncated], infos = self._frames.step(np.array([action]))
            total += float(rewards[0])
            if terminated or truncated:
                self._next_episode = obs
                seen.append(infos["final_obs"][0, 0])
                break
            seen.append(obs[0, 0])
        info = {key: value[0] for key, value in infos.items() if key != "final_obs"}
        return np.max(seen[-self._pooled :], axis=0), total, bool(terminated), bool(truncated), info

    def close(self) -> None:
        self._frames.close()
