"""One way to step environments with one agent each, whatever their autoreset mode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollflow.core.errors import ConfigError
from rollflow.core.seeding import derive_seed
from rollflow.envs.creation import EnvContext, EnvCreator
from rollflow.envs.group import EnvGroup
from rollflow.envs.multi_agent import AgentEnvs, is_multi_agent
from rollflow.envs.spaces import SpaceLayout
from rollflow.envs.wrappers import as_gymnasium_env

Leaves = list[np.ndarray]
"""Values of a space, as an array for each of its leaves."""
_ENDING_KEYS = ("final_obs", "final_info")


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
    """Returns a copy of nested dictionaries, lists and arrays. Other objects are shared."""
    if isinstance(info, dict):
        return {key: copied(value) for key, value in info.items()}
    if type(info) is list:
        return [copied(value) for value in info]
    return info.copy() if isinstance(info, np.ndarray) else info


def _first_obs(env: gymnasium.Env, seed: int | None) -> Any:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ConfigError(f"{env}.reset must return two values, obs and info.")
    return result[0]


class NativeEnvs(EnvGroup):
    """Steps a vector environment of Gymnasium's, ale-py's or EnvPool's, in any autoreset mode."""

    def __init__(self, env: Any) -> None:
        super().__init__([env])
        self._env = env
        self.members = list(getattr(getattr(env, "unwrapped", env), "envs", [env]))
        self.num_envs = int(env.num_envs)
        self.observations = SpaceLayout(env.single_observation_space, "obs")
        self.actions = SpaceLayout(env.single_action_space, "actions")
        self._mode = _autoreset_mode(env)
        self.spends_rows_on_resets = self._mode is AutoresetMode.NEXT_STEP
        self._ended = np.zeros(self.num_envs, bool)
        self._reset_keys: set[Any] = set()

    def reset(self, seed: int | None) -> Leaves:
        self._ended[:] = False
        is_envpool = hasattr(self._env, "async_reset")  # It is seeded when it is made.
        obs, infos = self._env.reset(seed=None if is_envpool else seed)
        self._reset_keys = set().union(*self._rows(infos))
        return self._leaves(obs)

    def step(self, actions: Leaves, resetting: bool = True) -> Steps:
        """Steps the vector environment. It resets by itself, whatever `resetting` says."""
        value, rewards, terminateds, truncateds, infos = self._env.step(
            self.actions.unflatten(actions)
        )
        obs, resets = self._leaves(value), None
        rewards = self._one_each("rewards", rewards)
        terminateds = self._one_each("terminateds", terminateds)
        truncateds = self._one_each("truncateds", truncateds)
        infos = copied(infos) if self.copies_infos else infos
        ended = np.logical_or(terminateds, truncateds)
        if self.spends_rows_on_resets:
            resets, self._ended = self._ended, ended
        indices = ended.nonzero()[0].tolist()
        last_obs = self._last_obs(obs, infos, indices) if indices else []
        if last_obs and self._mode is AutoresetMode.DISABLED:
            rewards, terminateds, truncateds = map(np.copy, (rewards, terminateds, truncateds))
            obs = self._reset_only(ended, obs)
        return Steps(obs, rewards, terminateds, truncateds, indices, last_obs, infos, resets)

    def reset_ended(self, steps: Steps) -> None:
        """Does nothing, since a vector environment's resets cannot be put off."""

    def get_state(self) -> dict[str, Any]:
        own = {"ended": self._ended.copy(), "reset_keys": sorted(self._reset_keys, key=str)}
        return super().get_state() | own

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._ended = state["ended"].copy()
        self._reset_keys = set(state.get("reset_keys", ()))

    def _leaves(self, value: Any) -> Leaves:
        leaves = self.observations.cast(self.observations.flatten(value), copy=False)
        for name, leaf in zip(self.observations.names, leaves, strict=True):
            if len(leaf) != self.num_envs:
                raise self._misshapen(name, leaf)
        return leaves

    def _one_each(self, name: str, values: Any) -> np.ndarray:
        values = np.asarray(values)
        if values.size != self.num_envs:
            raise self._misshapen(name, values)
        return values if values.ndim == 1 else values.ravel()

    def _misshapen(self, name: str, values: np.ndarray) -> ConfigError:
        return ConfigError(
            f"{self._env} gave {name} of shape {values.shape}, but must give one for each of its "
            f"{self.num_envs} environments."
        )

    def _last_obs(self, obs: Leaves, infos: Any, ended: list[int]) -> Leaves:
        """Returns the real last observations of the episodes that ended in these members."""
        if self._mode is not AutoresetMode.SAME_STEP:
            return [leaf.take(ended, 0) for leaf in obs]
        try:
            by_key = isinstance(infos, dict)
            last = [infos["final_obs"][i] if by_key else infos[i]["final_obs"] for i in ended]
        except KeyError:
            raise ConfigError(
                f"{self._env} resets in the same step, so its info must hold each episode's last "
                "observation as 'final_obs'."
            ) from None
        return self.observations.stack(last)

    def _reset_only(self, ended: np.ndarray, obs: Leaves) -> Leaves:
        """Resets the members that have `ended`, for a vector environment without autoreset."""
        going_on = [leaf[~ended] for leaf in obs]
        value, _ = self._env.reset(options={"reset_mask": ended.copy()})
        obs = self._leaves(value)
        for leaf, before in zip(obs, going_on, strict=True):
            if not np.array_equal(leaf[~ended], before, equal_nan=leaf.dtype.kind == "f"):
                raise ConfigError(
                    f"{self._env} ignores 'reset_mask' and changed environments whose episodes "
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
        if getattr(self._env, "unwrapped", self._env) is self._env:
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


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: making a second vector environment can overwrite `metadata`.
    for holder in (env, getattr(env, "unwrapped", env)):
        if (mode := getattr(holder, "autoreset_mode", None)) is not None:
            return AutoresetMode(mode)
    metadata = getattr(env, "metadata", {})
    if "autoreset_mode" not in metadata:
        raise ConfigError(
            f"{env} does not say how it resets. Set its metadata['autoreset_mode'] to a "
            "gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(metadata["autoreset_mode"])


Envs = SerialEnvs | NativeEnvs
"""Environments with one agent each. Observations and actions have a row for each of them."""


def open_envs(
    creator: EnvCreator, context: EnvContext, *, only_first: bool = False
) -> Envs | AgentEnvs:
    """Makes `context.num_envs` environments, or the one vector environment that `creator` gives."""
    first = creator(context.at(0))
    if hasattr(first, "num_envs") and hasattr(first, "single_observation_space"):
        return NativeEnvs(first)
    others = [] if only_first else [creator(context.at(i)) for i in range(1, context.num_envs)]
    return (AgentEnvs if is_multi_agent(first) else SerialEnvs)([first, *others])
