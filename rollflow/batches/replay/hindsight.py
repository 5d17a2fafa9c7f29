"""Hindsight replay (Andrychowicz et al. 2017): rows get goals that were reached after them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rollflow.batches.columns import take_rows
from rollflow.batches.replay.episodes import Episodes
from rollflow.batches.returns import n_step_columns
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.nests import Nest

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ROWS_CHECKED = 256


class Hindsight:
    """For a replay buffer: draws `goals` rows with a goal in hindsight for each with its own.

    `make_env()` returns an environment with `compute_reward(achieved_goal, desired_goal, info)`,
    and perhaps `compute_terminated`. It is called in the buffer's process, and never stepped.
    """

    def __init__(self, make_env: Callable[[], Any], goals: int = 4) -> None:
        self._make_env, self._share = make_env, check_count("goals", goals) / (goals + 1)
        self._takes_batches: dict[str, bool] = {}
        self._rows_checked = 0

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_functions"}

    @cached_property
    def _functions(self) -> dict[str, Any]:
        env = self._make_env()
        look_up = env.get_wrapper_attr if hasattr(env, "get_wrapper_attr") else env.__getattribute__
        functions = {}
        for name in ("compute_reward", "compute_terminated"):
            try:
                functions[name] = look_up(name)
            except AttributeError:
                if not functions:
                    raise ConfigError(f"Hindsight needs {env} to have compute_reward.") from None
        return functions

    def check_env(self) -> None:
        """Raises `ConfigError` unless the environment can compute rewards."""
        assert self._functions

    def _compute(self, name: str, achieved: Any, desired: Any, infos: Any) -> np.ndarray:
        """Calls a function of the environment on all rows at once, if that gives each row's own."""
        function, infos = self._functions[name], [{}] * len(desired) if infos is None else infos
        if self._takes_batches.get(name):
            return np.array(function(achieved, desired, infos))
        try:
            each = np.array([function(*row) for row in zip(achieved, desired, infos, strict=True)])
        except KeyError as error:
            raise ConfigError(
                f"The environment's {name} wants {error} in `info`. Add 'infos' to 'extra_columns'."
            ) from error
        if name not in self._takes_batches and len(np.unique(each)) > 1:
            self._takes_batches[name] = _agrees(lambda: function(achieved, desired, infos), each)
        return each.reshape(len(desired))

    def check(self, batch: SampleBatch) -> None:
        """Refuses a run whose first rewards are not those that `compute_reward` gives."""
        if self._rows_checked >= _ROWS_CHECKED:
            return
        rows = batch[: _ROWS_CHECKED - self._rows_checked]
        before, after = rows[SampleBatch.OBS], rows[SampleBatch.NEXT_OBS]
        if not (isinstance(before, Mapping) and {ACHIEVED, DESIRED} <= before.keys()):
            raise ConfigError(f"Hindsight needs observations with {ACHIEVED!r} and {DESIRED!r}.")
        earned, infos = rows[SampleBatch.REWARDS], rows.get(SampleBatch.INFOS)
        each = [
            self._compute("compute_reward", after[ACHIEVED], obs[DESIRED], infos)
            for obs in (before, after)
        ]
        if (differs := ~np.isclose(each, earned, 1e-3, 1e-4).any(0)).any():
            row = differs.argmax()
            raise ConfigError(
                f"A step earned {earned[row]:g}, but compute_reward gives {each[0][row]:g} for it, "
                "so rewards in hindsight would be of another kind. A wrapper that changes rewards "
                "must change compute_reward too."
            )
        self._rows_checked += rows.count

    def read(
        self, episodes: Episodes, drawn: np.ndarray, n_step: int, gamma: float, rng: Any
    ) -> dict[str, Nest]:
        """Returns the drawn rows as transitions of up to `n_step` steps, most with a new goal."""
        rows, count = episodes.rows, len(drawn)
        places = [episodes.place_of(serial) for serial in drawn.tolist()]
        left = np.array([len(place.serials) - place.at for place in places])
        is_changed, ahead = rng.random(count) < self._share, rng.integers(left).tolist()
        later = np.array([p.serials[p.at + n] for p, n in zip(places, ahead, strict=True)])
        goals = rows.read(later, 1, gamma)[SampleBatch.NEXT_OBS][ACHIEVED]

        lengths = np.minimum(left, n_step)
        serials = np.concatenate([p.serials[p.at : p.at + n_step] for p in places])
        steps = rows.read(serials, 1, gamma)
        if len(changed := np.flatnonzero(is_changed.repeat(lengths))):
            self._relabel(steps, changed, goals.repeat(lengths, 0)[changed])
        if n_step == 1:
            return steps
        firsts, following = lengths.cumsum() - lengths, np.arange(1, len(serials) + 1)
        following[firsts + lengths - 1] = following[steps[SampleBatch.TERMINATEDS]] = -1
        lasts, summed = n_step_columns(steps, firsts, following.__getitem__, n_step, gamma)
        next_obs = take_rows(steps[SampleBatch.NEXT_OBS], lasts)
        return take_rows(steps, firsts) | summed | {SampleBatch.NEXT_OBS: next_obs}

    def _relabel(self, steps: dict[str, Nest], rows: np.ndarray, goals: np.ndarray) -> None:
        before, after = steps[SampleBatch.OBS], steps[SampleBatch.NEXT_OBS]
        achieved, own_goals = after[ACHIEVED][rows], before[DESIRED][rows]
        infos = steps[SampleBatch.INFOS][rows] if SampleBatch.INFOS in steps else None
        before[DESIRED][rows] = after[DESIRED][rows] = goals
        steps[SampleBatch.REWARDS][rows] = self._compute("compute_reward", achieved, goals, infos)
        if "compute_terminated" not in self._functions:
            return
        try:
            ends = self._compute("compute_terminated", achieved, goals, infos).astype(bool)
        except NotImplementedError:
            del self._functions["compute_terminated"]
            return
        # An ending that the row's own goal does not explain, such as a fall, stays.
        if (ended := steps[SampleBatch.TERMINATEDS][rows]).any():
            given = achieved[ended], own_goals[ended], None if infos is None else infos[ended]
            ends[ended] |= ~self._compute("compute_terminated", *given).astype(bool)
        steps[SampleBatch.TERMINATEDS][rows] = ends
        if SampleBatch.DONES in steps:
            steps[SampleBatch.DONES] = (
                steps[SampleBatch.TERMINATEDS] | steps[SampleBatch.TRUNCATEDS]
            )


def _agrees(compute: Callable[[], Any], expected: np.ndarray) -> bool:
    try:
        found = np.asarray(compute())
    except Exception:  # It was written for one row.
        return False
    return found.shape == expected.shape and np.allclose(found, expected)
