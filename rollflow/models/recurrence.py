"""A policy's state from step to step: its model's, then the last action and reward if it asks."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest, leaves
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.tensors import ops

State = list[np.ndarray]


class Recurrence:
    def __init__(self, of_model: State, actions: SpaceLayout, settings: Config) -> None:
        self.num_states = len(of_model)
        self._actions = actions
        self._with_action = settings["lstm_use_prev_action"]
        self._with_reward = settings["lstm_use_prev_reward"]
        no_action = [np.zeros(x.shape, x.dtype) + getattr(x, "start", 0) for x in actions.leaves]
        no_reward = [np.zeros((), np.float32)]
        more = no_action * self._with_action + no_reward * self._with_reward
        self.initial = [np.array(part) for part in (*of_model, *more)]

    @classmethod
    def of(cls, model: Any, actions: SpaceLayout, settings: Config, backend: Any) -> Any:
        """None if the model has no memory."""
        initial: Any = getattr(model, "get_initial_state", list)()
        if not len(initial):
            for key in ("lstm_use_prev_action", "lstm_use_prev_reward"):
                if settings[key]:
                    raise ConfigError(f"'model.{key}' needs a model with memory: set 'use_lstm'.")
            return None
        try:
            inspect.signature(model.forward).bind("batch", "state", "seq_lens")
        except TypeError:
            raise ConfigError(
                f"{type(model).__name__} has an initial state, so its forward must take "
                "(batch, state, seq_lens)."
            ) from None
        return cls([np.array(backend.to_arrays(x), np.float32) for x in initial], actions, settings)

    def given(self, obs: Nest, state: Sequence[Any] | None) -> tuple[dict[str, Nest], State]:
        """What the model is given for one step: columns, and its own state."""
        rows = len(leaves(obs)[0])
        if state is None:
            state = [part[None].repeat(rows, 0) for part in self.initial]
        wanted = [(rows, *part.shape) for part in self.initial]
        if (shapes := [np.shape(part) for part in state]) != wanted:
            raise ValueError(f"The policy's state has the shapes {wanted}, not {shapes}.")
        state = [np.asarray(x, like.dtype) for x, like in zip(state, self.initial, strict=True)]
        if self._with_reward and np.isnan(state[-1]).any():
            raise ValueError(
                "The policy takes the last reward as an input. Pass prev_reward, or for a "
                "batch put the state through state_with_rewards."
            )
        return self.split(obs, state)

    def split(self, obs: Nest, state: list[Any]) -> tuple[dict[str, Nest], State]:
        """The same unchecked, for arrays or tensors."""
        columns, rest = {SampleBatch.OBS: obs}, state[self.num_states :]
        if self._with_reward:
            columns[SampleBatch.PREV_REWARDS] = rest.pop()
        if self._with_action:
            columns[SampleBatch.PREV_ACTIONS] = self._actions.unflatten(rest)
        return columns, state[: self.num_states]

    def after(self, of_model: State, actions: Nest) -> State:
        """The reward is not known yet. NaN stands for it, so that leaving it out is an error."""
        taken = [np.array(leaf) for leaf in self._actions.flatten(actions)]
        unknown = [np.full(len(taken[0]), np.nan, np.float32)]
        return [*of_model, *taken * self._with_action, *unknown * self._with_reward]

    def with_rewards(self, state: Sequence[Any], rewards: Any) -> State:
        return [*state[:-1], np.array(rewards, np.float32)] if self._with_reward else list(state)

    @property
    def input_columns(self) -> list[str]:
        actions, rewards = [SampleBatch.PREV_ACTIONS], [SampleBatch.PREV_REWARDS]
        return actions * self._with_action + rewards * self._with_reward


def run_step(model: Any, given: Any) -> tuple[Any, ...]:
    """`run_once` for a model with memory. It takes `(columns, state)`, and adds its new state."""
    columns, state, *lengths = given
    ones = lengths[0] if lengths else ops.arange(state[0], state[0].shape[0]) * 0 + 1
    inputs, after = model(columns, list(state), ones)
    return inputs, model.value_function() if hasattr(model, "value_function") else None, *after
