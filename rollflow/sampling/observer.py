"""Following episodes with one agent step by step, for the user's callbacks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.envs.vector import Envs, Leaves, Steps
from rollflow.sampling.callbacks import call_episode_hook
from rollflow.sampling.episodes import Episode


class EpisodeObserver:
    """Keeps an `Episode` up to date for each environment, and calls the episode callbacks.

    This costs time on every step, so a worker has one only if user code is given episodes.
    """

    def __init__(self, envs: Envs, worker: Any) -> None:
        self._envs, self._worker, self._hooks = envs, worker, worker.hooks
        self._current: dict[int, Episode] = {}
        self._ended: list[Episode] = []
        """The episodes that have ended, and whose rows have not been handed out."""
        self._just_ended: list[Episode] = []

    def start_all(self, ids: np.ndarray, obs: Leaves) -> None:
        self._ended, self._just_ended = [], []
        for index, episode_id in enumerate(ids.tolist()):
            self._start(index, episode_id, obs)

    def observe(self, actions: Leaves, steps: Steps, rewards: np.ndarray) -> None:
        """Records a step. Ended environments are reset only after their callbacks have run."""
        envs, infos = self._envs, self._envs.infos_by_env(steps)
        last_rows = {index: row for row, index in enumerate(steps.ended)}
        for index, episode in self._current.items():
            if steps.resets is not None and steps.resets[index]:
                continue
            ended = index in last_rows
            last = (steps.last_obs, last_rows[index]) if ended else (steps.obs, index)
            episode.last_obs = self._obs_at(*last)
            episode.last_action = envs.actions.row(actions, index)
            episode.last_reward, episode.last_info = float(rewards[index]), infos[index]
            episode.length += 1
            episode.total_reward += episode.last_reward
            episode.terminated = bool(steps.terminateds[index])
            episode.truncated = bool(steps.truncateds[index])
            call_episode_hook(self._hooks.episode_step, episode, self._envs, self._worker)
            if ended:
                call_episode_hook(self._hooks.episode_end, episode, self._envs, self._worker)
                self._just_ended.append(episode)
        envs.reset_ended(steps)
        reset = steps.ended if steps.resets is None else np.flatnonzero(steps.resets).tolist()
        for index in reset:
            self._start(index, self._current[index].episode_id + self._envs.num_envs, steps.obs)

    def take_custom_metrics(self) -> list[Mapping[str, float]]:
        """Returns those of each newly ended episode. Postprocessing may still add to them."""
        ended, self._just_ended = self._just_ended, []
        self._ended += ended
        return [episode.custom_metrics for episode in ended]

    def take_episodes(self) -> list[Episode]:
        """Returns the episodes that may have rows to hand out, and forgets the ended ones."""
        ended, self._ended = self._ended, []
        return [*ended, *self._current.values()]

    def _start(self, index: int, episode_id: int, obs: Leaves) -> None:
        episode = self._current[index] = Episode(episode_id, index, self._obs_at(obs, index))
        call_episode_hook(self._hooks.episode_start, episode, self._envs, self._worker)

    def _obs_at(self, obs: Leaves, index: int) -> Any:
        return self._envs.observations.unflatten([leaf[index].copy() for leaf in obs])

    def get_state(self) -> list[dict[str, Any]]:
        return [dict(vars(episode)) for episode in self._current.values()]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        self._current = {index: Episode(**fields) for index, fields in enumerate(state)}
        self._ended, self._just_ended = [], []
