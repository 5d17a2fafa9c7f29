"""A policy that acts at random: an opponent, or a baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.core.nests import Nest, leaves
from rollflow.core.settings import Config
from rollflow.distributions.composite import distribution_for, input_size
from rollflow.envs.spaces import has_action_mask
from rollflow.models import features
from rollflow.policies.policy import Policy


class RandomPolicy(Policy):
    """Draws uniformly from the legal actions, whether or not it explores. It does not learn."""

    supports_towers = True

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._masked = has_action_mask(self.observation_space)
        if self._masked:
            self._choices = sum(map(input_size, self.action_layout.leaves))
            self._distribution = distribution_for(self.action_layout)
            features.check_action_mask(self.observation_layout, self.action_layout, self._choices)

    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        layout = self.action_layout
        rows = len(leaves(np.asarray(obs) if type(obs) is list else obs)[0])
        if not self._masked:
            return layout.unflatten([self._draw(leaf, rows) for leaf in layout.leaves]), [], {}
        logits = features.masked_logits(np.zeros((rows, self._choices), np.float32), obs)
        features.check_something_is_legal(logits, layout)
        return self._distribution(logits, None).sample(self.rng), [], {}

    def _draw(self, leaf: Any, rows: int) -> np.ndarray:
        shape = (rows, *leaf.shape)
        if not isinstance(leaf, spaces.Box):
            size = 2 if isinstance(leaf, spaces.MultiBinary) else getattr(leaf, "nvec", None)
            drawn = self.rng.integers(leaf.n if size is None else size, size=shape)
            return (drawn + getattr(leaf, "start", 0)).astype(leaf.dtype)
        if np.dtype(leaf.dtype).kind != "f":
            return self.rng.integers(leaf.low, leaf.high, shape, leaf.dtype, endpoint=True)
        # Where a bound is missing there is no uniform distribution, so the range is 2 wide.
        low = np.where(
            leaf.bounded_below, leaf.low, np.where(leaf.bounded_above, leaf.high - 2, -1)
        )
        high = np.where(leaf.bounded_above, leaf.high, low + 2)
        return self.rng.uniform(low, high, shape).astype(leaf.dtype)
