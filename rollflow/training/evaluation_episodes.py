"""Which episodes an evaluation plays, and where it stops."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from rollflow.sampling.callbacks import Callbacks, Hooks
from rollflow.sampling.episodes import EpisodeSummary

Show = Callable[[Any, Any], None]


class StopSampling(Exception):
    """Ends a fragment before any environment is reset. The next one starts new episodes."""


class EpisodeCounter(Callbacks):
    """Counts the episodes that were asked for, and calls the user's callbacks for those alone.

    Each environment plays a fixed share. Taking the first to end would favour short episodes.
    """

    resumable = True

    def __init__(
        self, users: Hooks, longest: int, show: Show | None, on_step: Callable[[], Any]
    ) -> None:
        self._users, self._on_step = users, on_step
        self._longest = longest
        self._show = show
        self._needs_reset = False
        self.to_start: list[int] = []
        """For each environment, the episodes that it has yet to start."""
        self.playing: dict[int, dict[tuple[Any, str], float]] = {}
        """For each environment in a counted episode, the returns of all its agents so far."""
        self.played: list[EpisodeSummary] = []
        self.cut_short = 0

    def assign_episodes(self, episodes: int, num_envs: int) -> None:
        """Divides the episodes among the environments as evenly as can be."""
        self.played = []
        self.to_start = [len(range(index, episodes, num_envs)) for index in range(num_envs)]

    def is_complete(self) -> bool:
        return not self.playing and not any(self.to_start)

    def on_episode_start(self, *, env_index: int, **given: Any) -> None:  # type: ignore[override]
        if env_index in self.playing:
            raise RuntimeError("An environment was reset in the middle of an evaluation episode.")
        if self.to_start[env_index]:
            self.to_start[env_index] -= 1
            self.playing[env_index] = {}
            self._forward(self._users.episode_start, env_index, given)

    def on_episode_step(self, *, env_index: int, **given: Any) -> None:  # type: ignore[override]
        self._on_step()
        if env_index not in self.playing:
            return
        episode = given["episode"]
        is_cut = episode.length >= self._longest and not (episode.terminated or episode.truncated)
        episode.truncated |= is_cut
        self.playing[env_index].update(getattr(episode, "agent_rewards", {}))
        self._forward(self._users.episode_step, env_index, given)
        if is_cut:
            self.cut_short += 1
            self._needs_reset = True
            self.on_episode_end(env_index=env_index, **given)

    def on_episode_end(self, *, env_index: int, **given: Any) -> None:  # type: ignore[override]
        if env_index not in self.playing:
            return
        if self._users.episode_end is not None:
            self._users.episode_end(env_index=env_index, **given)
        self.played.append(_summary(given["episode"], self.playing.pop(env_index)))
        # A vector environment resets all or none, so one that was cut short waits for the others.
        if not self.playing and (self._needs_reset or self.is_complete()):
            self._needs_reset = False
            raise StopSampling

    def _forward(self, hook: Any, env_index: int, given: dict[str, Any]) -> None:
        if hook is not None:
            hook(env_index=env_index, **given)
        if self._show is not None and env_index == 0:
            self._show(given["env"], given["episode"])


def _summary(episode: Any, agent_rewards: dict[tuple[Any, str], float]) -> EpisodeSummary:
    fields = episode.total_reward, episode.length, episode.env_index, episode.custom_metrics
    if not hasattr(episode, "agent_rewards"):
        return EpisodeSummary(*fields)
    by_policy: dict[str, tuple[float, int]] = {}
    for (_, policy_id), reward in agent_rewards.items():
        total, agents = by_policy.get(policy_id, (0.0, 0))
        by_policy[policy_id] = total + reward, agents + 1
    return EpisodeSummary(*fields, by_policy)


def skip_idle_envs(env: Any, counter: EpisodeCounter) -> None:
    """Stops the members of a `SyncVectorEnv` from stepping once they have played their share."""
    vector = getattr(env, "unwrapped", env)
    if isinstance(vector, SyncVectorEnv):
        vector.envs = [_SkipUncounted(one, counter, index) for index, one in enumerate(vector.envs)]


class _SkipUncounted(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, counter: EpisodeCounter, index: int) -> None:
        super().__init__(env)
        self._counter = counter
        self._index = index
        self._first: tuple[Any, dict[str, Any]] | None = None

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        if self._first is None or self._counter.to_start[self._index]:
            self._first = self.env.reset(**options)
        return self._first

    def step(self, action: Any) -> Any:
        if self._index in self._counter.playing or self._first is None:
            return self.env.step(action)
        obs, info = self._first
        return obs, 0.0, False, False, info
