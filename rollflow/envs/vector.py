"""One way to step environments with one agent each, whatever their autoreset mode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollflow.core.arrays import is_tensor, to_device, to_numpy
from rollflow.core.errors import ConfigError
from rollflow.core.nests import map_leaves
from rollflow.core.seeding import derive_seed
from rollflow.envs.conventions import LAST_OBS_KEYS, Conventions, is_vector
from rollflow.envs.creation import EnvContext, EnvCreator
from rollflow.envs.external import ExternalEnv, ExternalEnvs
from rollflow.envs.group import EnvGroup
from rollflow.envs.multi_agent import AgentEnvs, is_multi_agent
from rollflow.envs.spaces import SpaceLayout
from rollflow.envs.wrappers import as_gymnasium_env

Leaves = list[np.ndarray]
"""Values of a space, as an array for each of its leaves."""
_ENDING_KEYS = (*LAST_OBS_KEYS, "final_info")


class Steps(NamedTuple):
    """The outcome of one step of every environment. The next step may overwrite its arrays."""

    obs: Leaves
    """The observations to act on next."""
    rewards: Any
    terminateds: Any
    truncateds: Any
    ended: list[int]
    """The environments whose episodes ended, in rising order."""
    last_obs: Leaves
    """Copies of those episodes' real last observations. Empty if none ended."""
    infos: Any
    resets: np.ndarray | None = None
    """The environments that spent this step on a reset, and ignored their action."""
    unseen: Sequence[int] = ()
    """Those that were truncated without a last observation, so that this step gives no row."""


class SerialEnvs(EnvGroup):
    """Steps single environments one after another, and resets them in the step that ends them."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = [as_gymnasium_env(env) for env in envs]
        super().__init__(envs)
        self.observations = SpaceLayout(self._envs[0].observation_space, "obs")
        self.actions = SpaceLayout(self._envs[0].action_space, "actions")
        self._discrete = isinstance(self.actions.space, gymnasium.spaces.Discrete)
        self._plain_dtypes = _plain_dtypes(self.observations)

    def reset(self, seed: int | None) -> Leaves:
        obs = self.observations.empty(self.num_envs)
        for index, env in enumerate(self._envs):
            self.stepping = index
            self._store(obs, index, _first_obs(env, derive_seed(seed, "env", index)))
        return obs

    def step(self, actions: Leaves, resetting: bool = True) -> Steps:
        """Steps each environment. Without `resetting`, ended ones wait for `reset_ended`."""
        count = self.num_envs
        each_action: Any
        if self.actions.nested:
            each_action = [self.actions.row(actions, index) for index in range(count)]
        else:
            each_action = actions[0].tolist() if self._discrete else actions[0]
        obs = self.observations.empty(count)
        only, shape, plain = obs[0], obs[0].shape[1:], self._plain_dtypes
        rewards, terminateds, truncateds, infos = [], [False] * count, [False] * count, []
        last = {}
        for index, env in enumerate(self._envs):
            self.stepping = index
            result = env.step(each_action[index])
            if len(result) != 5:
                raise ConfigError(
                    f"{env}.step returned {len(result)} values. Gymnasium's are five: "
                    "obs, reward, terminated, truncated, info."
                )
            value, reward, terminated, truncated, info = result
            rewards.append(reward)
            infos.append(copied(info) if self.copies_infos else info)
            if terminated or truncated:
                terminateds[index], truncateds[index] = bool(terminated), bool(truncated)
                last[index] = self.observations.stack([value])
                value = _first_obs(env, None) if resetting else value
            # Stored at once, since environments may all return one and the same array.
            if type(value) is np.ndarray and value.shape == shape and value.dtype in plain:
                only[index] = value
            else:
                self._store(obs, index, value)
        last_obs = [*map(np.concatenate, zip(*last.values(), strict=True))] if last else []
        return Steps(obs, rewards, terminateds, truncateds, [*last], last_obs, infos)

    def reset_ended(self, steps: Steps) -> None:
        """Resets the environments that ended in `steps`, and stores their first observations."""
        for index in steps.ended:
            self._store(steps.obs, index, _first_obs(self._envs[index], None))

    def _store(self, obs: Leaves, index: int, value: Any) -> None:
        for leaf, row in zip(obs, self.observations.stack([value]), strict=True):
            leaf[index] = row[0]

    def infos_by_env(self, steps: Steps) -> list[dict[str, Any]]:
        return steps.infos


def _plain_dtypes(layout: SpaceLayout) -> tuple[np.dtype, ...]:
    """Returns the dtypes that are stored without a check. An overflow shows as an infinity."""
    if layout.nested:
        return ()
    dtype = layout.leaves[0].dtype
    return (dtype, np.dtype(np.float64)) if dtype == np.float32 else (dtype,)


def copied(info: Any) -> Any:
    """Returns a copy of nested dictionaries, lists and arrays, with tensors as arrays.

    Other objects are shared.
    """
    if isinstance(info, dict):
        return {key: copied(value) for key, value in info.items()}
    if type(info) is list:
        return [copied(value) for value in info]
    return to_numpy(info).copy() if isinstance(info, np.ndarray) or is_tensor(info) else info


def _first_obs(env: gymnasium.Env, seed: int | None) -> Any:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ConfigError(f"{env}.reset must return two values, obs and info.")
    return result[0]


class NativeEnvs(EnvGroup):
    """Steps a vector environment in NumPy, in any autoreset mode. It may be one of tensors."""

    def __init__(self, env: Any) -> None:
        super().__init__([env])
        self.env, self.conventions = env, Conventions(env)
        self.members = list(getattr(getattr(env, "unwrapped", env), "envs", [env]))
        self.num_envs, self._mode = self.conventions.num_envs, self.conventions.mode
        self.observations = SpaceLayout(self.conventions.spaces[0], "obs")
        self.actions = SpaceLayout(self.conventions.spaces[1], "actions")
        self.loses_rows, self.policy_obs = self.conventions.loses_rows, self.conventions.policy_obs
        self.is_pure = getattr(env, "steps_purely", None) is True
        self.is_seeded_when_made = hasattr(env, "async_reset")  # EnvPool's.
        self.device: str | None = None
        """Where its tensors are, if its last reset gave tensors."""
        self.needs_the_host: str | None = None
        """Why each step of its tensors has to be looked at on the host, if it has."""
        self.awaits_reset = np.zeros(self.num_envs, bool)
        """Which members will spend their next step on a reset."""
        self._reset_keys: set[Any] = set()

    def reset(self, seed: int | None) -> Leaves:
        self.awaits_reset[:] = False
        obs, infos = self.env.reset(seed=None if self.is_seeded_when_made else seed)
        self._reset_keys = set().union(*self._rows(copied(infos)))
        given = self.observations.flatten(obs)
        self.device = str(given[0].device) if all(map(is_tensor, given)) else None
        self.needs_the_host = self._why_the_host(given) if self.device else None
        return self._leaves(obs)

    def _why_the_host(self, given: list[Any]) -> str | None:
        if self._mode is AutoresetMode.DISABLED:
            return "it does not reset by itself"
        for name, leaf, space in zip(
            self.observations.names, given, self.observations.leaves, strict=True
        ):
            rule: Any = "same_kind" if space.dtype.kind == "f" else "safe"
            if not np.can_cast(to_numpy(leaf).dtype, space.dtype, rule):
                return f"its {name} is {leaf.dtype}, and its space {space.dtype}"
        return None

    def step_as_it_is(self, actions: Any) -> tuple[Any, ...]:
        """Steps the vector environment, and leaves its five results as arrays or tensors."""
        obs, rewards, terminateds, truncateds, infos = self.env.step(actions)
        terminateds = self._one_each("terminateds", terminateds)
        truncateds = self._one_each("truncateds", truncateds)
        if self.conventions.time_limits_terminate:
            terminateds = terminateds | truncateds
        return obs, self._one_each("rewards", rewards), terminateds, truncateds, infos

    def step(self, actions: Leaves, resetting: bool = True) -> Steps:
        """Steps the vector environment. It resets by itself, whatever `resetting` says."""
        given = self.actions.unflatten([*map(self._for_the_env, actions)])
        value, *outcome, infos = self.step_as_it_is(given)
        rewards, terminateds, truncateds = map(to_numpy, outcome)
        obs, resets = self._leaves(value), None
        ended = np.logical_or(terminateds, truncateds)
        if self._mode is AutoresetMode.NEXT_STEP:
            resets, self.awaits_reset = self.awaits_reset, ended
        indices, unseen = ended.nonzero()[0].tolist(), []
        last_obs = self._last_obs(obs, infos, indices) if indices else []
        if last_obs is None:
            self.conventions.check_may_lack_last_obs()
            last_obs = [leaf.take(indices, 0) for leaf in obs]
            unseen = [index for index in indices if not terminateds[index]]
        infos = copied(infos) if self.copies_infos else infos
        if last_obs and self._mode is AutoresetMode.DISABLED:
            rewards, terminateds, truncateds = map(np.copy, (rewards, terminateds, truncateds))
            obs = self._reset_only(ended, obs)
        return Steps(
            obs, rewards, terminateds, truncateds, indices, last_obs, infos, resets, unseen
        )

    def _for_the_env(self, array: np.ndarray) -> Any:
        return array if self.device is None else to_device(array, self.device)

    def steps_with_rows(self, dones: np.ndarray) -> np.ndarray:
        """Given the ends of the last `step_as_it_is` calls, returns those not spent on a reset."""
        if self._mode is not AutoresetMode.NEXT_STEP:
            return np.ones_like(dones)
        resets, self.awaits_reset = (
            np.column_stack([self.awaits_reset, dones[:, :-1]]),
            dones[:, -1].copy(),
        )
        return ~resets

    def reset_ended(self, steps: Steps) -> None:
        """Does nothing, since a vector environment's resets cannot be put off."""

    def get_state(self) -> dict[str, Any]:
        own = {"ended": self.awaits_reset.copy(), "reset_keys": sorted(self._reset_keys, key=str)}
        return super().get_state() | own | {"tensors": [self.device, self.needs_the_host]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.awaits_reset = state["ended"].copy()
        self._reset_keys = set(state.get("reset_keys", ()))
        self.device, self.needs_the_host = state.get("tensors", (None, None))

    def _leaves(self, value: Any) -> Leaves:
        given = [*map(to_numpy, self.observations.flatten(value))]
        leaves = self.observations.cast(given, copy=False)
        for name, leaf in zip(self.observations.names, leaves, strict=True):
            if len(leaf) != self.num_envs:
                raise self._misshapen(name, leaf)
        return leaves

    def _one_each(self, name: str, values: Any) -> Any:
        values = values if is_tensor(values) else np.asarray(values)
        if values.shape == (self.num_envs,):
            return values
        if math.prod(values.shape) != self.num_envs:
            raise self._misshapen(name, values)
        return values.ravel()

    def _misshapen(self, name: str, values: np.ndarray) -> ConfigError:
        return ConfigError(
            f"{self.env} gave {name} of shape {tuple(values.shape)}, but must give one for each "
            f"of its {self.num_envs} environments."
        )

    def _last_obs(self, obs: Leaves, infos: Any, ended: list[int]) -> Leaves | None:
        """Returns the real last observations of these members' episodes, if it has given them."""
        if self._mode is not AutoresetMode.SAME_STEP:
            return [leaf.take(ended, 0) for leaf in obs]
        if (final := self.conventions.last_obs_in(infos)) is None:
            return None
        if self.device is None or isinstance(final, list | np.ndarray):
            return self.observations.stack([map_leaves(to_numpy, final[i]) for i in ended])
        return [leaf.take(ended, 0) for leaf in self._leaves(final)]

    def _reset_only(self, ended: np.ndarray, obs: Leaves) -> Leaves:
        """Resets the members that have `ended`, for a vector environment without autoreset."""
        going_on = [leaf[~ended] for leaf in obs]
        value, _ = self.env.reset(options={"reset_mask": self._for_the_env(ended.copy())})
        obs = self._leaves(value)
        for leaf, before in zip(obs, going_on, strict=True):
            if not np.array_equal(leaf[~ended], before, equal_nan=leaf.dtype.kind == "f"):
                raise ConfigError(
                    f"{self.env} ignores 'reset_mask' and changed environments whose episodes "
                    "had not ended. Use another autoreset mode."
                )
        return obs

    def infos_by_env(self, steps: Steps) -> list[dict[str, Any]]:
        """Returns each member's info. For an episode's last step, that is its `final_info`."""
        rows = self._rows(steps.infos)
        if self._mode is not AutoresetMode.SAME_STEP:
            return rows
        ended = set(steps.ended)
        return [self._own_info(row, i in ended) for i, row in enumerate(rows)]

    def _rows(self, infos: Any) -> list[dict[str, Any]]:
        if isinstance(infos, dict):
            return [_info_row(infos, index) for index in range(self.num_envs)]
        return list(infos)  # As Gymnasium's DictInfoToList gives them.

    def _own_info(self, row: dict[str, Any], ended: bool) -> dict[str, Any]:
        """Returns `final_info` and what wrappers added, without the next episode's first info."""
        others = {key: value for key, value in row.items() if key not in _ENDING_KEYS}
        if not ended or "final_info" not in row:
            return others
        if getattr(self.env, "unwrapped", self.env) is self.env:
            return row["final_info"]
        added = {key: value for key, value in others.items() if key not in self._reset_keys}
        return added | row["final_info"]


def _info_row(infos: dict[Any, Any], index: int) -> dict[Any, Any]:
    """Returns one member's part of an info with an array per key, and masks under `_key`."""
    row, masks = {}, {f"_{key}" for key in infos}
    for key, value in infos.items():
        if key in masks or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(value, dict):
            row[key] = _info_row(value, index)
        else:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            row[key] = value[index] if has_rows else value
    return row


Envs = SerialEnvs | NativeEnvs
"""Environments with one agent each. Observations and actions have a row for each of them."""


def open_envs(
    creator: EnvCreator, context: EnvContext, *, only_first: bool = False
) -> Envs | AgentEnvs:
    """Makes `context.num_envs` environments, or the one vector environment that `creator` gives."""
    first = creator(context.at(0))
    if isinstance(first, ExternalEnv):
        return ExternalEnvs(first)
    if is_vector(first):
        return NativeEnvs(first)
    others = [] if only_first else [creator(context.at(i)) for i in range(1, context.num_envs)]
    return (AgentEnvs if is_multi_agent(first) else SerialEnvs)([first, *others])
