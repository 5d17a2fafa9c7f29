"""One of RLlib's policies, as operators expect a policy to be."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, SampleBatch
from rollflow.batches.rllib import columns_for_rllib
from rollflow.batches.sample_batch import from_rllib
from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_extra
from rollflow.core.locks import locked
from rollflow.core.nests import Arrays, Nest
from rollflow.learning.minibatches import minibatch_rows
from rollflow.learning.statistics import CUSTOM_METRICS_KEY, LEARNER_STATS_KEY, TD_ERROR
from rollflow.policies import Policy
from rollflow.policies.action_scaling import ActionScaling


def to_rllib(batch: Batch) -> Any:
    """Returns a batch as RLlib's `SampleBatch` or `MultiAgentBatch`, over the same arrays."""
    theirs = import_extra("ray.rllib.policy.sample_batch", "rllib", "to_rllib")
    if isinstance(batch := from_rllib(batch), SampleBatch):
        return theirs.SampleBatch(columns_for_rllib(batch))
    converted = {name: to_rllib(rows) for name, rows in batch.policy_batches.items()}
    return theirs.MultiAgentBatch(converted, batch.count)


class RLlibPolicy(Policy):
    """Wraps one of RLlib's policies as a `Policy`. Other attributes are those of `wrapped`."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        own = {"seed": wrapped.config.get("seed")}
        super().__init__(wrapped.observation_space, wrapped.action_space, own)
        self.config, self.model = wrapped.config, wrapped.model
        rescales = bool(wrapped.config.get("normalize_actions"))
        self.action_scaling = ActionScaling(self.action_layout, rescales)
        self._has_list_of_weights = isinstance(wrapped.get_weights(), list)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    @locked
    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        return self.wrapped.compute_actions(obs, state, explore=explore)

    @locked
    def compute_single_action(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: Any = None, **more: Any
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        raw, state, extras = self.wrapped.compute_single_action(obs, state, explore=explore, **more)
        layout = self.action_layout
        actions = layout.clipped(self.action_scaling.rescaled(layout.stack([raw])))
        return layout.row(actions, 0), list(state or ()), extras

    def get_initial_state(self) -> list[np.ndarray]:
        return self.wrapped.get_initial_state()

    @locked
    def learn_on_batch(self, batch: SampleBatch) -> dict[str, Any]:
        info = _as_info(self.wrapped.learn_on_batch(to_rllib(batch)))
        self.weights_version += 1
        return info

    def learn_epochs(
        self,
        num_sgd_iter: int,
        minibatch_size: int,
        buffer_index: int = 0,
        *,
        shuffle: bool = True,
        parts: int | None = None,
    ) -> dict[str, Any]:
        batch, rng = self._loaded_batch(buffer_index), self._shuffling if shuffle else None
        lengths = self._runs_of_rows(batch)
        rows = minibatch_rows(batch.count, minibatch_size, num_sgd_iter, rng, parts, lengths)
        return self._learn(_of_whole_runs(list(rows), lengths), buffer_index)

    def _runs_of_rows(self, batch: SampleBatch) -> np.ndarray:
        """The lengths of what must stay together: V-trace's fragments, or a memory's sequences."""
        length = getattr(self.wrapped, "get_batch_divisibility_req", lambda: 1)()
        if length == 1 and SampleBatch.STATE_IN in batch:
            return batch[SampleBatch.SEQ_LENS]
        if batch.count % length:
            raise ValueError(
                f"{type(self.wrapped).__name__} learns from whole fragments of {length} rows, "
                f"and this batch has {batch.count}."
            )
        return np.full(batch.count // length, length)

    @locked
    def compute_gradients(self, batch: SampleBatch) -> tuple[Any, dict[str, Any]]:
        gradients, fetches = self.wrapped.compute_gradients(to_rllib(batch))
        # PyTorch's are the model's own tensors, which its next backward pass would overwrite.
        return [_on_host(gradient) for gradient in gradients], _as_info(fetches)

    @locked
    def apply_gradients(self, gradients: Any) -> None:
        if len(getattr(self.wrapped, "_optimizers", ())) > 1:
            raise ConfigError(
                f"{type(self.wrapped).__name__} has several optimizers, so RLlib cannot apply "
                "gradients to it. Use TrainOneStep."
            )
        self.wrapped.apply_gradients([_on_host(gradient) for gradient in gradients])
        self.weights_version += 1

    @locked
    def update_target(self) -> None:
        self.wrapped.update_target()

    @locked
    def get_weights(self) -> Arrays:
        weights = self.wrapped.get_weights()
        named = enumerate(weights) if self._has_list_of_weights else weights.items()
        return {str(name): np.array(weight) for name, weight in named}

    @locked
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        in_order = (weights[str(index)] for index in range(len(weights)))
        self.wrapped.set_weights(list(in_order) if self._has_list_of_weights else dict(weights))
        self.weights_version += 1

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        self.global_timestep = global_vars.get("timestep", self.global_timestep)
        theirs = {**global_vars, "timestep": self.global_timestep}
        self.lock.when_free(lambda: self.wrapped.on_global_var_update(theirs))

    @locked
    def get_state(self) -> dict[str, Any]:
        return self.wrapped.get_state()

    @locked
    def set_state(self, state: Mapping[str, Any]) -> None:
        self.wrapped.set_state(state)
        self.weights_version += 1


def _on_host(tensor: Any) -> np.ndarray | None:
    if tensor is None:
        return None
    return np.array(tensor.detach().cpu().numpy() if hasattr(tensor, "detach") else tensor)


def _as_info(fetches: Mapping[str, Any]) -> dict[str, Any]:
    """RLlib's fetches as an `info`. Its statistics become floats, so that they are averaged."""
    statistics = dict(fetches.get(LEARNER_STATS_KEY, {}))
    errors = fetches.get(TD_ERROR, statistics.pop(TD_ERROR, None))
    numbers = {
        n: float(x) if np.ndim(x) == 0 and x is not None else x for n, x in statistics.items()
    }
    info = {LEARNER_STATS_KEY: numbers, CUSTOM_METRICS_KEY: fetches.get(CUSTOM_METRICS_KEY, {})}
    return info if errors is None else {**info, TD_ERROR: _on_host(errors)}


def _of_whole_runs(minibatches: list[np.ndarray], lengths: np.ndarray) -> list[np.ndarray]:
    """Moves each run of rows that two minibatches share into the first of them."""
    rows = np.concatenate(minibatches)
    starts = np.flatnonzero([*np.isin(rows, lengths.cumsum() - lengths), True])
    cuts = starts[np.searchsorted(starts, np.cumsum([len(one) for one in minibatches]))]
    return np.split(rows, np.unique(cuts)[:-1])
