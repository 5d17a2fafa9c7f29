"""Numbering episodes and adding up their returns, a fragment at a time."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.sampling.episodes import MOST_SUMMARIES_KEPT, EpisodeSummary, FinishedEpisodes

_EPISODE_BITS = 40
_BITS_PER_RESTART = 32


class EpisodeTracker:
    """Gives episodes ids that are unique across workers, and keeps summaries of finished ones."""

    def __init__(self, num_envs: int, worker_index: int, restart_count: int = 0) -> None:
        of_this_restart = (restart_count << _BITS_PER_RESTART) % (1 << _EPISODE_BITS)
        self._first_ids = (worker_index << _EPISODE_BITS) + of_this_restart + np.arange(num_envs)
        self._numbers = np.zeros(num_envs, np.int64)
        self._rewards = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._finished: deque[EpisodeSummary] = deque(maxlen=MOST_SUMMARIES_KEPT)
        self._total = 0
        self.finished_steps = 0
        """The summed length of all episodes that have ended."""

    def abandon(self) -> None:
        """Forgets the episodes under way, because their environments are about to be reset."""
        self._numbers += 1
        self._rewards[:] = 0
        self._lengths[:] = 0

    def current_ids(self) -> np.ndarray:
        return self._first_ids + len(self._numbers) * self._numbers

    def current_lengths(self) -> np.ndarray:
        return self._lengths

    def position(self, env: int, dones: np.ndarray, valid: np.ndarray) -> tuple[int, int]:
        """Returns the episode id and step, from 1, that follow these steps of a new fragment."""
        ends = np.flatnonzero(dones)
        steps = valid[ends[-1] + 1 :].sum() if len(ends) else self._lengths[env] + valid.sum()
        return int(self.current_ids()[env]) + len(self._numbers) * len(ends), int(steps) + 1

    def advance(
        self,
        rewards: np.ndarray,
        dones: np.ndarray,
        valid: np.ndarray,
        custom_metrics: Sequence[Mapping[str, float]] | None,
    ) -> np.ndarray:
        """Adds up a fragment, given as [envs, steps] arrays, and returns each step's episode id."""
        envs, first_ids = len(dones), self.current_ids()[:, None]
        if not np.count_nonzero(dones) and np.count_nonzero(valid) == valid.size:
            self._rewards = self._rewards + np.add.reduce(rewards, 1)
            self._lengths = self._lengths + dones.shape[1]
            return first_ids.repeat(dones.shape[1], 1)
        ended_before = dones.cumsum(1) - dones
        ids = first_ids + envs * ended_before
        # A slot for each episode that an environment touches, and one for its next.
        ended = dones.sum(axis=1)
        first_slots = np.cumsum(ended + 1) - (ended + 1)
        slots, size = first_slots[:, None] + ended_before, envs + int(ended.sum())
        totals = np.bincount(slots[valid], rewards[valid], size).astype(np.float64)
        lengths = np.bincount(slots[valid], minlength=size)
        totals[first_slots] += self._rewards
        lengths[first_slots] += self._lengths
        self._rewards, self._lengths = totals[first_slots + ended], lengths[first_slots + ended]
        self._numbers += ended
        in_order = slots.T[dones.T]
        fields = [a.tolist() for a in (totals[in_order], lengths[in_order], np.nonzero(dones.T)[1])]
        self._finished.extend(
            map(EpisodeSummary, *fields, custom_metrics or itertools.repeat(None))
        )
        self._total += len(in_order)
        self.finished_steps += sum(fields[1])
        return ids

    def add_finished(self, summary: EpisodeSummary) -> None:
        """Records an episode whose collector has added it up itself."""
        self._numbers[summary.env_index] += 1
        self._finished.append(summary)
        self._total += 1
        self.finished_steps += summary.length

    def take_finished(self) -> FinishedEpisodes:
        finished = FinishedEpisodes(self._total, list(self._finished))
        self._finished.clear()
        self._total = 0
        return finished

    def get_state(self) -> dict[str, Any]:
        return {
            "numbers": self._numbers.copy(),
            "rewards": self._rewards.copy(),
            "lengths": self._lengths.copy(),
            "finished": [tuple(summary) for summary in self._finished],
            "total": self._total,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._finished.clear()
        self._finished.extend(EpisodeSummary(*fields) for fields in state["finished"])
        self._total = state["total"]
        if len(state["numbers"]) == len(self._numbers):
            self._numbers[:], self._rewards[:] = state["numbers"], state["rewards"]
            self._lengths[:] = state["lengths"]
        else:  # Past every id that has been used.
            self._numbers[:] = (state["numbers"].max() + 1) * len(state["numbers"])
