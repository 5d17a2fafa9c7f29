"""The layout of a policy's recurrent state."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import is_tensor
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest, leaves
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.tensors import ops

State = list[np.ndarray]


class Recurrence:
    """The parts of a state: the model's own, then the last action and reward if it uses them."""

    def __init__(self, of_model: State, actions: SpaceLayout, settings: Config) -> None:
        self.num_states = len(of_model)
        self._actions = actions
        self._with_action = settings["lstm_use_prev_action"]
        self._with_reward = settings["lstm_use_prev_reward"]
        self.initial = [np.array(part) for part in of_model]
        """The state of one row at the start of an episode."""
        self.input_columns: list[str] = []
        """The columns besides `obs` that the model reads."""
        if self._with_action:
            self.initial += [
                np.full(x.shape, getattr(x, "start", 0), x.dtype) for x in actions.leaves
            ]
            self.input_columns.append(SampleBatch.PREV_ACTIONS)
        if self._with_reward:
            self.initial.append(np.zeros((), np.float32))
            self.input_columns.append(SampleBatch.PREV_REWARDS)

    @classmethod
    def of(cls, model: Any, actions: SpaceLayout, settings: Config, backend: Any) -> Any:
        """Returns the layout of this model's state, or None if the model has no memory."""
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
        """Checks a policy's state, and returns the model's columns and state for one step."""
        rows = len(leaves(obs)[0])
        if state is None:
            state = [part[None].repeat(rows, 0) for part in self.initial]
        wanted = [(rows, *part.shape) for part in self.initial]
        if (shapes := [np.shape(part) for part in state]) != wanted:
            raise ValueError(f"The policy's state has the shapes {wanted}, not {shapes}.")
        if is_tensor(state[0]):  # Looking at its values would make the host wait.
            return self.split(obs, list(state))
        state = [np.asarray(x, like.dtype) for x, like in zip(state, self.initial, strict=True)]
        if self._with_reward and np.isnan(state[-1]).any():
            raise ValueError(
                "The policy takes the last reward as an input. Pass prev_reward, or for a "
                "batch put the state through state_with_rewards."
            )
        return self.split(obs, state)

    def split(self, obs: Nest, state: list[Any]) -> tuple[dict[str, Nest], State]:
        """Like `given`, but unchecked, so that it works on tensors too."""
        columns, rest = {SampleBatch.OBS: obs}, state[self.num_states :]
        if self._with_reward:
            columns[SampleBatch.PREV_REWARDS] = rest.pop()
        if self._with_action:
            columns[SampleBatch.PREV_ACTIONS] = self._actions.unflatten(rest)
        return columns, state[: self.num_states]

    def after(self, of_model: State, actions: Nest) -> State:
        """Returns the policy's state after these actions.

        NaN stands for the reward, which is not known yet, so that leaving it out is an error.
        """
        taken = [np.array(leaf) for leaf in self._actions.flatten(actions)]
        state = [*of_model, *taken] if self._with_action else list(of_model)
        if self._with_reward:
            state.append(np.full(len(taken[0]), np.nan, np.float32))
        return state

    def with_rewards(self, state: Sequence[Any], rewards: Any) -> State:
        return [*state[:-1], np.array(rewards, np.float32)] if self._with_reward else list(state)


def run_step(model: Any, given: Any) -> tuple[Any, ...]:
    """`run_once` for a model with memory. It takes `(columns, state)`, and adds its new state."""
    columns, state, *lengths = given
    ones = lengths[0] if lengths else ops.arange(state[0], state[0].shape[0]) * 0 + 1
    inputs, after = model(columns, list(state), ones)
    return inputs, model.value_function() if hasattr(model, "value_function") else None, *after
