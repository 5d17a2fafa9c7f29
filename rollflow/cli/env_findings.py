"""What a run of random actions shows about an environment, and which of it will hurt learning."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.policies import Policy

_LARGE, _SMALL = 100, 1e-3
_SPREAD_RATIO = 1000
_EPISODES_TO_JUDGE = 3
_FILTER = "Scale them to about 1, or set 'observation_filter' to MeanStdFilter."

Finding = tuple[str, str]
"""`Error` or `Warning`, and a sentence or two."""


class Measurements:
    """Follows the extremes of one agent's observations and rewards, and how its episodes end."""

    def __init__(self, policy: Policy) -> None:
        self._observations, self._actions = policy.observation_layout, policy.action_layout
        self.steps = 0
        self._lows: list[Any] = [math.inf] * len(self._observations.leaves)
        self._highs: list[Any] = [-math.inf] * len(self._observations.leaves)
        self._rewards = math.inf, -math.inf
        self._playing: dict[int, tuple[int, float]] = {}
        self._ended: list[tuple[int, float, bool]] = []
        """Each episode's length and return, and whether it terminated."""

    def add(self, batch: SampleBatch) -> None:
        if not batch.count:
            return
        self.steps += batch.count
        for column in (SampleBatch.OBS, SampleBatch.NEXT_OBS):
            for index, leaf in enumerate(self._observations.flatten(batch[column])):
                self._lows[index] = np.minimum(self._lows[index], leaf.min(0).astype(float))
                self._highs[index] = np.maximum(self._highs[index], leaf.max(0).astype(float))
        rewards = batch[SampleBatch.REWARDS].tolist()
        self._rewards = min(self._rewards[0], *rewards), max(self._rewards[1], *rewards)
        columns = SampleBatch.EPS_ID, SampleBatch.DONES, SampleBatch.TERMINATEDS
        for reward, episode, done, terminated in zip(
            rewards, *map(batch.get, columns), strict=True
        ):
            length, total = self._playing.pop(episode, (0, 0.0))
            if done:
                self._ended.append((length + 1, total + reward, bool(terminated)))
            else:
                self._playing[episode] = length + 1, total + reward

    def summary(self) -> Iterator[str]:
        """Yields lines that say what was seen."""
        yield f"{self.steps:,} random steps ended {len(self._ended):,} episodes."
        ranges = list(zip(self._observations.names, self._lows, self._highs, strict=True))
        ranges.append(("rewards", *self._rewards))
        if self._ended:
            lengths, returns, _ = zip(*self._ended, strict=True)
            ranges += [("episode lengths", lengths, lengths), ("returns", returns, returns)]
        for name, low, high in ranges:
            yield f"  {name}: {np.min(low):.4g} to {np.max(high):.4g}"

    def findings(self) -> Iterator[Finding]:
        """Yields what is wrong, or will hurt learning."""
        layout = self._observations
        for name, space, low, high in zip(
            layout.names, layout.leaves, self._lows, self._highs, strict=True
        ):
            if isinstance(space, spaces.Box):
                yield from _of_a_box(name, space, low, high)
        if all(map(np.array_equal, self._lows, self._highs)):
            yield "Warning", "The observation never changed, so a policy has nothing to go by."
        for name, space in zip(self._actions.names, self._actions.leaves, strict=True):
            if isinstance(space, spaces.Box) and not space.is_bounded():
                yield (
                    "Warning",
                    (
                        f"{name!r} has no bounds. SAC and TD3 need them, and other methods "
                        "begin with actions of about 1, whatever the environment expects."
                    ),
                )
        for text in (*self._of_rewards(), *self._of_episodes()):
            yield "Warning", text

    def _of_rewards(self) -> Iterator[str]:
        (low, high), largest = self._rewards, max(map(abs, self._rewards))
        if low == high and (not low or len({length for length, *_ in self._ended}) < 2):
            yield (
                f"Every reward was {low:g}, so random actions give nothing to learn from. "
                "Try a shaped reward, a curriculum, curiosity or hindsight replay."
            )
        elif not _SMALL <= largest <= _LARGE:
            yield (
                f"The largest reward was {largest:.4g} in size, and the losses suit about 1. "
                "Scale the rewards, or set 'normalize_rewards'."
            )

    def _of_episodes(self) -> Iterator[str]:
        if not self._ended:
            yield (
                "No episode ended, so a run would report no return. Add a time limit, such as "
                "env_config's 'max_episode_steps', or take more --steps if episodes are longer."
            )
            return
        longest = max(length for length, *_ in self._ended)
        at_the_limit = [terminated for length, _, terminated in self._ended if length == longest]
        is_a_limit = len(at_the_limit) >= max(_EPISODES_TO_JUDGE, len(self._ended) / 2)
        if is_a_limit and all(at_the_limit) and longest > 1:
            yield (
                f"{len(at_the_limit):,} episodes terminated at exactly step {longest:,}. If that "
                "is a time limit which the observation does not show, return it as truncated, or "
                "the values will be wrong."
            )


def _of_a_box(name: str, space: spaces.Box, low: Any, high: Any) -> Iterator[Finding]:
    if (is_outside := (low < space.low) | (high > space.high)).any():
        at = tuple(np.argwhere(np.atleast_1d(is_outside))[0].tolist())
        seen, bounds = (
            " to ".join(f"{np.atleast_1d(edge)[at]:.4g}" for edge in edges)
            for edges in ((low, high), (space.low, space.high))
        )
        yield "Error", f"{name}{list(at)} went from {seen}, outside its bounds of {bounds}."
    if space.dtype == np.uint8 and len(space.shape) > 1:  # Models scale an image themselves.
        return
    largest, spreads = np.maximum(-low, high).max(), np.atleast_1d(high - low)
    spreads = spreads[spreads > 0]
    if largest > _LARGE or 0 < largest < _SMALL:
        yield "Warning", f"The values of {name!r} reach {largest:.4g} in size. {_FILTER}"
    elif len(spreads) and (ratio := spreads.max() / spreads.min()) > _SPREAD_RATIO:
        yield (
            "Warning",
            f"Some values of {name!r} vary {ratio:,.0f} times as much as others. {_FILTER}",
        )
