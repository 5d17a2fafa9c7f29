"""A model's inputs from earlier steps, which its `view_requirements` ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.rllib.networks.base import ViewRequirement

_COLUMNS = SampleBatch.OBS, SampleBatch.ACTIONS, SampleBatch.REWARDS


class History:
    """Keeps an episode's last observations, actions and rewards as the policy's state."""

    def __init__(self, policy: Any, views: Mapping[str, ViewRequirement]) -> None:
        if (
            policy.learns_from_replay
            or policy.observation_layout.nested
            or policy.action_layout.nested
        ):
            raise ConfigError(
                "view_requirements need an on-policy algorithm, and no nested spaces."
            )
        for name, view in views.items():
            latest = 0 if view.data_col == SampleBatch.OBS else -1
            if view.data_col not in _COLUMNS or view.steps().max() > latest:
                raise ConfigError(f"The view {name!r} must be of earlier {', '.join(_COLUMNS)}.")
        self._views = {name: (_COLUMNS.index(v.data_col), v.steps()) for name, v in views.items()}
        kinds = *policy.observation_layout.kinds, *policy.action_layout.kinds, ((), np.float32)
        self.initial = [
            np.zeros(
                (max([1, *(-s.min() for c, s in self._views.values() if c == n)]), *shape), dtype
            )
            for n, (shape, dtype) in enumerate(kinds)
        ]

    @property
    def names(self) -> list[str]:
        return list(self._views)

    def views(self, obs: np.ndarray, state: Sequence[np.ndarray] | None) -> dict[str, np.ndarray]:
        """Returns the model's inputs at these observations."""
        past = list(state or (part[None].repeat(len(obs), 0) for part in self.initial))
        past[0] = np.concatenate([past[0], obs[:, None]], 1)
        return {name: past[n][:, steps - (n == 0)] for name, (n, steps) in self._views.items()}

    def after(self, obs: np.ndarray, state: Any, actions: np.ndarray) -> list[np.ndarray]:
        """Returns the state after a step. Its reward is 0 until `with_rewards` is called."""
        state = state or [part[None].repeat(len(obs), 0) for part in self.initial]
        latest = obs, actions, np.zeros(len(obs))
        pairs = zip(state, latest, strict=True)
        return [
            np.concatenate([old[:, 1:], new[:, None]], 1).astype(old.dtype) for old, new in pairs
        ]

    def with_rewards(self, state: Sequence[np.ndarray], rewards: Any) -> list[np.ndarray]:
        earned = state[2].copy()
        earned[:, -1] = rewards
        return [*state[:2], earned]
