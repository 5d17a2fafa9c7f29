"""Running a Keras model to choose actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import randomness
from rollflow.backends.tf2.models import PolicyModel
from rollflow.backends.tf2.naming import NormalizationTables
from rollflow.backends.tf2.state import watch_values
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.learning.minibatches import capacity_for, tensor_dtype
from rollflow.learning.trace_cache import TraceCache


def acting(model: PolicyModel) -> Any:
    return tf.device(model.home)


def to_tensors(arrays: Nest, model: PolicyModel) -> Nest:
    with acting(model):
        return map_leaves(lambda a: tf.identity(np.asarray(a, tensor_dtype(a.dtype))), arrays)


def to_arrays(tensors: Nest) -> Nest:
    return map_leaves(lambda t: _to_array(t) if tf.is_tensor(t) else t, tensors)


def _to_array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(
        (tf.cast(tensor, tf.float32) if tensor.dtype == "bfloat16" else tensor).numpy()
    )


class Runner:
    """Runs a model on arrays, as a graph if `may_trace`. An eager Keras call takes milliseconds."""

    def __init__(self, model: PolicyModel, may_trace: bool, run: Callable[..., Any]) -> None:
        self._model, self._run = model, run
        self._graphs: TraceCache[Any] = TraceCache(
            "The model chooses actions", None if may_trace else "tracing is off"
        )
        self._tables = NormalizationTables(model)

    def __call__(self, obs: Nest) -> tuple[Any, ...]:
        self._graphs.drop_if_stale()
        if self._graphs.traces and self._tables.have_changed():
            self._graphs.traces.clear()
        with acting(self._model):
            if not self._graphs.untraceable and (outputs := self._run_graph(obs)) is not None:
                return outputs
            return tuple(map(to_arrays, self._run(self._model, to_tensors(obs, self._model))))

    def _run_graph(self, obs: Nest) -> Any:
        rows = len(leaves(obs)[0])
        # The number of rows varies when episodes are bootstrapped, and each costs a trace.
        kept = np.minimum(np.arange(capacity_for(rows)), rows - 1)
        padded = map_leaves(lambda a: tf.constant(np.asarray(a[kept], tensor_dtype(a.dtype))), obs)
        given = padded, tf.constant(randomness.new_seed())
        key = tuple((*leaf.shape, leaf.dtype) for leaf in leaves(padded))
        if (graph := self._graphs.traces.get(key)) is None:
            graph = self._graphs.add(
                lambda: key,
                lambda: watch_values(self._model, lambda: self._seeded(*given)),
                lambda: tf.function(self._seeded, autograph=False).get_concrete_function(*given),
            )
            self._tables = NormalizationTables(self._model)
        return graph and tuple(t if t is None else t.numpy()[:rows] for t in graph(*given))

    def _seeded(self, obs: Nest, seed: tf.Tensor) -> Any:
        with randomness.drawing_from(seed):
            return self._run(self._model, obs)
