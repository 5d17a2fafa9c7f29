"""Environments whose steps are pure functions of PyTorch tensors, and a CartPole that is one."""

import copy
import math
import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rollflow.core.errors import ConfigError, describe
from rollflow.core.nests import Nest, leaves, map_leaves, named_leaves
from rollflow.core.seeding import global_random_state

__all__ = ["PureEnv", "TensorCartPole"]

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def by_row(condition: Tensor, chosen: Nest, other: Nest) -> Nest:
    """Takes each row from `chosen` where the condition holds, and from `other` elsewhere."""
    return map_leaves(
        lambda x, y: torch.where(condition.reshape(-1, *[1] * (y.dim() - 1)), x, y), chosen, other
    )


def _kind(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else describe(value)


class PureEnv(VectorEnv):
    """A vector environment whose step Rollflow compiles together with the policy's.

    A subclass passes one environment's spaces to `__init__`, and defines `initial_state`,
    `transition` and `observe`. A state is a tensor, or a dictionary or tuple of them, with a row
    for each environment. `config` is the `env_config`, whose keys `num_envs` and `device` take the
    place of the worker's own.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(
        self,
        config: Mapping[str, Any] | None,
        observation_space: spaces.Space,
        action_space: spaces.Space,
    ) -> None:
        settings = {
            "num_envs": 1,
            "device": "cpu",
            **getattr(config, "__dict__", {}),
            **(config or {}),
        }
        self.num_envs, self.device = settings["num_envs"], torch.device(settings["device"])
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, self.num_envs)
        self.action_space = batch_space(action_space, self.num_envs)
        self.state: Nest = None

    def __getattr__(self, name: str) -> Any:
        if name == "num_envs":
            raise ConfigError(f"{type(self).__name__} must call super().__init__ with its spaces.")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def initial_state(self, count: int, generator: torch.Generator) -> Nest:
        """Returns the first states of `count` episodes on `self.device`, drawn by `generator`."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_state.")

    def transition(self, state: Nest, actions: Nest) -> tuple[Nest, Tensor, Tensor, Tensor]:
        """Returns the next state, and each row's reward, `terminated` and `truncated`.

        It must not change its arguments or the environment, nor branch on a tensor's values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transition.")

    def observe(self, state: Nest) -> Nest:
        """Returns each row's observation. The same rules hold as for `transition`."""
        raise NotImplementedError(f"{type(self).__name__} must define observe.")

    @property
    def steps_purely(self) -> bool:
        """Whether `advance` can take the place of `step`, which a subclass may have replaced."""
        return getattr(self.step, "__func__", None) is PureEnv.step

    def why_impure(self, take_a_step: Callable[[], None]) -> str | None:
        """Tries a step, and undoes it. Returns what a trace of it would get wrong, if anything."""

        def generators() -> bytes:
            return pickle.dumps([global_random_state(), *copies.values()])

        before = dict(vars(self))
        copies = {n: copy.deepcopy(x) for n, x in before.items() if isinstance(x, _GENERATORS)}
        vars(self).update(copies)
        during, unused = dict(vars(self)), generators()
        try:
            take_a_step()
            assigned = [n for n, x in vars(self).items() if n not in during or x is not during[n]]
        finally:
            vars(self).clear()
            vars(self).update(before)
        if assigned:
            return f"the environment's step assigns {assigned[0]!r}; keep that in its state"
        if generators() != unused:
            return "the environment's step draws from NumPy or Python; draw with PyTorch"
        return None

    def draw_states(self, count: int) -> Nest:
        """Calls `initial_state` with a generator that is seeded from `np_random`."""
        generator = torch.Generator(self.device).manual_seed(int(self.np_random.integers(2**63)))
        return self._with_rows("initial_state", self.initial_state(count, generator), count)

    def _with_rows(self, method: str, result: Nest, count: int) -> Nest:
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (count,):
                raise self._wrong(method, f"tensors with {count} rows", leaf)
        return result

    def _observed(self, state: Nest) -> Nest:
        return self._with_rows("observe", self.observe(state), self.num_envs)

    def _checked_transition(self, state: Nest, actions: Nest) -> tuple[Any, ...]:
        after, *outcome = self.transition(state, actions)
        for name, part in zip(("rewards", "terminated", "truncated"), outcome, strict=True):
            is_flag, wanted = name != "rewards", "numbers" if name == "rewards" else "flags"
            has_rows = isinstance(part, Tensor) and part.shape == (self.num_envs,)
            if not has_rows or (part.dtype == torch.bool) != is_flag:
                raise self._wrong("transition", f"{name} as {self.num_envs} {wanted}", part)
        old, new = (dict(named_leaves("state", nest)) for nest in (state, after))
        for name in old | new:
            if _kind(old.get(name)) != _kind(new.get(name)):
                wanted = f"{name} as initial_state does, {_kind(old.get(name))}"
                raise self._wrong("transition", wanted, new.get(name))
        return after, *outcome

    def _wrong(self, method: str, wanted: str, given: Any) -> ConfigError:
        return ConfigError(
            f"{type(self).__name__}.{method} must give {wanted}, not {_kind(given)}."
        )

    def advance(self, state: Nest, actions: Nest, starts: Nest) -> tuple[Any, ...]:
        """Takes a step, and puts `starts` in the place of the episodes that it ends.

        Returns the state, the observations, the rewards, both flags, and the observations that the
        actions led to.
        """
        state, rewards, terminateds, truncateds = self._checked_transition(state, actions)
        dones, reached = terminateds | truncateds, self._observed(state)
        obs = by_row(dones, self.observe(starts), reached)
        return by_row(dones, starts, state), obs, rewards, terminateds, truncateds, reached

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        """Starts an episode in every environment."""
        super().reset(seed=seed)
        self.state = self.draw_states(self.num_envs)
        return self._observed(self.state), {}

    def step(self, actions: Nest) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps all environments. `info["final_obs"]` has the observations from before resets."""
        starts = self.draw_states(self.num_envs)
        self.state, obs, rewards, ended, cut, reached = self.advance(self.state, actions, starts)
        return obs, rewards, ended, cut, {"final_obs": reached, "_final_obs": ended | cut}


class TensorCartPole(PureEnv):
    """CartPole-v1 (Barto et al. 1983), in single precision."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.gravity, self.cart_mass, self.pole_mass, self.half_length = 9.8, 1.0, 0.1, 0.5
        self.force, self.seconds_per_step, self.time_limit = 10.0, 0.02, 500
        self.largest_position, self.largest_angle = 2.4, math.radians(12)
        high = 2 * np.array([self.largest_position, np.inf, self.largest_angle, np.inf], np.float32)
        super().__init__(config, spaces.Box(-high, high), spaces.Discrete(2))

    def initial_state(self, count: int, generator: torch.Generator) -> Nest:
        """Returns the position, speed, angle and spin, each within ±0.05, and the steps taken."""
        motion = 0.1 * torch.rand(count, 4, generator=generator, device=self.device) - 0.05
        return motion, torch.zeros(count, dtype=torch.int64, device=self.device)

    def transition(self, state: Nest, actions: Nest) -> tuple[Nest, Tensor, Tensor, Tensor]:
        motion, steps = state
        _, speed, angle, spin = motion.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        moment = self.pole_mass * self.half_length
        push = (self.force * (2 * actions - 1) + moment * spin * spin * sin) / mass
        inertia = self.half_length * (4 / 3 - self.pole_mass * cos * cos / mass)
        turning = (self.gravity * sin - cos * push) / inertia
        rates = torch.stack([speed, push - moment * turning * cos / mass, spin, turning], 1)
        motion, steps = motion + self.seconds_per_step * rates, steps + 1
        position, _, angle, _ = motion.abs().unbind(1)
        has_fallen = (position > self.largest_position) | (angle > self.largest_angle)
        return (motion, steps), torch.ones_like(angle), has_fallen, steps >= self.time_limit

    def observe(self, state: Nest) -> Nest:
        return state[0]
