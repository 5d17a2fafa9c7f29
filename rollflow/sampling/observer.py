"""Following episodes step by step. A worker does so only if some hook is given an `Episode`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollflow.envs.vector import Envs, Leaves, Steps
from rollflow.sampling.callbacks import Hooks


@dataclasses.dataclass
class Episode:
    """An episode under way. Observations and rewards are the environment's own."""

    episode_id: int
    env_index: int
    last_obs: Any
    last_action: Any = None
    last_reward: float = 0.0
    last_info: dict[str, Any] = dataclasses.field(default_factory=dict)
    length: int = 0
    total_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    user_data: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For your own notes."""
    custom_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """Numbers whose mean, minimum and maximum over episodes are reported."""

    # RLlib's names.
    def last_observation_for(self, agent_id: Any = None) -> Any:
        return self.last_obs

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self.last_action

    def last_reward_for(self, agent_id: Any = None) -> float:
        return self.last_reward

    def last_info_for(self, agent_id: Any = None) -> dict[str, Any]:
        return self.last_info


class EpisodeObserver:
    def __init__(self, envs: Envs, hooks: Hooks, worker: Any) -> None:
        self._envs = envs
        self._hooks = hooks
        self._worker = worker
        self._current: dict[int, Episode] = {}
        self._just_ended: list[Episode] = []
        self.by_id: dict[int, Episode] = {}
        """The episodes whose rows have yet to be postprocessed, or to be sampled."""

    def start_all(self, ids: np.ndarray, obs: Leaves) -> None:
        self._just_ended, self.by_id = [], {}
        for index, episode_id in enumerate(ids.tolist()):
            self._start(index, episode_id, obs)

    def after_step(self, actions: Leaves, steps: Steps, rewards: np.ndarray) -> None:
        envs, infos = self._envs, self._envs.infos_by_env(steps)
        for index, episode in self._current.items():
            if steps.resets is not None and steps.resets[index]:
                continue
            ended = steps.last_obs.get(index)
            episode.last_obs = self._obs_at(ended, 0) if ended else self._obs_at(steps.obs, index)
            episode.last_action = envs.actions.row(actions, index)
            episode.last_reward, episode.last_info = float(rewards[index]), infos[index]
            episode.length += 1
            episode.total_reward += episode.last_reward
            episode.terminated = bool(steps.terminateds[index])
            episode.truncated = bool(steps.truncateds[index])
            self._call(self._hooks.episode_step, episode)
            if ended:
                self._call(self._hooks.episode_end, episode)
                self._just_ended.append(episode)

    def after_resets(self, steps: Steps) -> None:
        reset = steps.last_obs if steps.resets is None else np.flatnonzero(steps.resets).tolist()
        for index in reset:
            self._start(index, self._current[index].episode_id + self._envs.num_envs, steps.obs)

    def take_custom_metrics(self) -> list[Mapping[str, float]]:
        """Those of each episode that has ended, in order. Postprocessing may still add to them."""
        ended, self._just_ended = self._just_ended, []
        return [episode.custom_metrics for episode in ended]

    def _start(self, index: int, episode_id: int, obs: Leaves) -> None:
        episode = Episode(episode_id, index, self._obs_at(obs, index))
        self._current[index] = self.by_id[episode_id] = episode
        self._call(self._hooks.episode_start, episode)

    def _obs_at(self, obs: Leaves, index: int) -> Any:
        return self._envs.observations.unflatten([leaf[index].copy() for leaf in obs])

    def _call(self, hook: Callable[..., None] | None, episode: Episode) -> None:
        if hook is not None:
            members, worker = self._envs.members, self._worker
            env = members[episode.env_index if len(members) > 1 else 0]
            place = {
                "env_index": episode.env_index,
                "worker": worker,
                "policies": worker.policy_map,
            }
            hook(episode=episode, env=env, **place)

    def get_state(self) -> list[dict[str, Any]]:
        return [dict(vars(episode)) for episode in self._current.values()]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        self._current = {index: Episode(**fields) for index, fields in enumerate(state)}
        going_on = (e for e in self._current.values() if not (e.terminated or e.truncated))
        self.by_id = {episode.episode_id: episode for episode in going_on}
