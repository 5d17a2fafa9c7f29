"""Running a model outside its loss, on arrays, and reading and writing its weights."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space

from rollflow.backends.backend import Backend, Runner
from rollflow.batches.columns import concat_columns, take_rows
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import is_tensor
from rollflow.core.errors import ConfigError, check_same_arrays, describe
from rollflow.core.nests import Arrays, Nest, leaves, map_leaves
from rollflow.core.seeding import global_generators_kept, global_random_state
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.learning.placement import Placement
from rollflow.learning.sequences import Sequences
from rollflow.models import features
from rollflow.models.attributes import ATTRIBUTE, ModelAttributes, generators_moved
from rollflow.models.buffers import ModelBuffers
from rollflow.models.calls import run_once
from rollflow.models.normalizers import Normalizers
from rollflow.models.recurrence import Recurrence, run_step
from rollflow.tensors.ops import Tensor

_TRIAL_ROWS = 3
# With more, OpenBLAS wakes its threads for a small network, and they then spin on a core each.
_ROWS_AT_A_TIME = 64
_FEW_WEIGHTS = 30_000
_NUMBERS_AT_A_TIME = 2**24  # On a GPU, so that a batch of images needs little more memory.


class ModelRunner:
    """Owns the model that `make_model` returns, with its recurrent state layout and its buffers.

    Its methods take raw observations, and normalise them. The default network runs in NumPy where
    that is faster, and any other model in its backend. Given PyTorch's tensors, they return those.
    """

    def __init__(
        self,
        make_model: Callable[[], Any],
        backend: Backend,
        observations: SpaceLayout,
        actions: SpaceLayout,
        normalizers: Normalizers,
        config: Config,
        placement: Placement,
    ) -> None:
        self._arguments = make_model, backend, observations, actions, normalizers, config
        self.backend = backend
        self.normalizers = normalizers
        self._observations = observations
        self._placement = placement
        self.is_masked = has_action_mask(observations.space)
        generators = global_random_state()
        self.model = backend.make_model(make_model, observations, placement)
        drew_in_python, drew_in_numpy = generators_moved(generators)
        # Keras draws its own seeds from Python's generator.
        self._is_random = drew_in_numpy or (drew_in_python and config["framework"] == "torch")
        self.is_default = type(self.model) is backend.DefaultModel
        self.recurrence = Recurrence.of(self.model, actions, config["model"], backend)
        self.run = self.eager_function()
        """Runs the model in its backend on what it takes, as arrays."""
        self.in_numpy = False
        self.may_trace = False
        self.threads: int | None = None
        self.compiled: list[Callable[[Nest, Arrays], Any]] = []
        """For the default network: the outputs' function, and the values'."""
        self.buffers: ModelBuffers | None = None

    def eager_function(self) -> Runner:
        """Like `run`, but never traced."""
        return self.backend.make_runner(self.model, False, self._step_function)

    @property
    def _step_function(self) -> Callable[..., Any]:
        return run_step if self.recurrence else run_once

    def _trial(self) -> tuple[Any, ...]:
        """Runs the model on blank observations. Lazy layers make their weights in the first one."""
        blank = self._observations.empty(_TRIAL_ROWS)
        for array, leaf in zip(blank, self._observations.leaves, strict=True):
            array[...] = getattr(leaf, "start", 0)
        return self.forward(self._observations.unflatten(blank))

    def inspect_custom_model(self, action_space: Space, num_outputs: int) -> None:
        """Checks the shapes of a user's model's outputs, and finds its buffers."""
        inputs, values, *_ = self._trial()
        name = type(self.model).__name__
        if np.shape(inputs) != (_TRIAL_ROWS, num_outputs):
            raise ConfigError(
                f"For {_TRIAL_ROWS} rows, {name} gave outputs of shape {np.shape(inputs)}. "
                f"{action_space} needs [rows, {num_outputs}]."
            )
        # A value of shape [rows, 1] would broadcast against [rows], and train on nonsense.
        if values is not None and np.shape(values) != (_TRIAL_ROWS,):
            raise ConfigError(
                f"For {_TRIAL_ROWS} rows, {name}.value_function() gave shape {np.shape(values)}. "
                "It must be [rows]."
            )
        with global_generators_kept():
            attributes = ModelAttributes(
                self.model, self.backend, self._trial, _TRIAL_ROWS, self._is_random
            )
            self.buffers = ModelBuffers(self.model, self.backend, attributes, self._trial)

    def check_ignores(self, key: str) -> None:
        """Raises if a user's model's outputs depend on this key of the observations."""
        layout, outputs = self._observations, []
        for number in range(2):
            given = []
            for path, leaf in zip(layout.paths, map(deepcopy, layout.leaves), strict=True):
                leaf.seed(number if path[0] == key else 0)
                given.append(np.array([leaf.sample() for _ in range(_TRIAL_ROWS)]))
            with global_generators_kept():
                generator = self.backend.get_random_state()
                outputs.append(self.forward(layout.unflatten(given))[0])
                self.backend.set_random_state(generator)
        if not np.array_equal(outputs[0], outputs[1], equal_nan=True):
            raise ConfigError(
                f"The outputs of {type(self.model).__name__} depend on obs[{key!r}], which only "
                "its value_function may read."
            )

    def allow_tracing(self, threads: int | None) -> None:
        """Lets the backend trace the model from now on. It must have all its weights."""
        self.run = self.backend.make_runner(self.model, True, self._step_function)
        self.may_trace, self.threads = True, threads
        if self.is_default:
            self.compiled = [self.backend.compile_forward(self.model, n, threads) for n in (0, 1)]

    def note_placement(self, placement: Placement) -> None:
        """Chooses between NumPy and the backend, once the model has its weights and its device."""
        self._placement = placement
        self.in_numpy = self.is_default and self.model.acts_in_numpy()

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether it is a default network that is quicker to run in NumPy than to ask a GPU for."""
        network = self.model.network if self.is_default else None
        return bool(network and not network.has_images and network.num_weights() < _FEW_WEIGHTS)

    def normalize(self, obs: Nest) -> Nest:
        return self.normalizers.normalize(np.asarray(obs) if type(obs) is list else obs)

    def forward(self, obs: Nest, state: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """The distribution inputs, the values or None, and each part of the model's new state."""
        obs = self.normalize(obs)
        given = self.recurrence.given(obs, state) if self.recurrence else None
        if not self._runs_in_numpy(obs):
            return self.run(given or obs)
        return self._run_in_numpy(*(given or ({SampleBatch.OBS: obs}, [])))

    def forward_with(self, weights: Arrays) -> Callable[..., tuple[Any, ...]]:
        """Returns a `forward` in which these arrays stand in for some of the weights."""
        backend, model = self.backend, self.model
        held = model.arrays() | weights if self.in_numpy else backend.to_tensors(weights, model)

        def in_backend(given: Nest) -> Any:
            return backend.weights.run_with(model, held, lambda: self._step_function(model, given))

        def forward(obs: Nest, state: Sequence[Any] | None = None) -> tuple[Any, ...]:
            obs = self.normalize(obs)
            given = self.recurrence.given(obs, state) if self.recurrence else None
            if self.in_numpy:
                columns, state = given or ({SampleBatch.OBS: obs}, [])
                return self._run_in_numpy(columns, state, held)
            return self.in_backend(in_backend, given or obs)

        return forward

    def _runs_in_numpy(self, given: Nest) -> bool:
        return self.in_numpy and not _has_tensors(given)

    def _run_in_numpy(
        self, columns: Mapping[str, Nest], state: Sequence[Any], weights: Any = None
    ) -> tuple[Any, ...]:
        weights = weights or self.model.arrays()
        inputs, values, after = self.model.network.run(weights, columns, state)
        if self.is_masked:
            inputs = features.masked_logits(inputs, columns[SampleBatch.OBS])
        return inputs, values, *after

    def values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray | None:
        """The values alone, or None if the model has no critic."""
        if self._runs_in_numpy(obs) and not self.recurrence:
            values = functools.partial(self.model.network.values_alone, self.model.arrays())
            return in_chunks(values, self.normalize(obs))
        return (self.forward(obs, state) if self.recurrence else self._forward_in_chunks(obs))[1]

    def _forward_in_chunks(self, obs: Nest) -> tuple[Any, ...]:
        if self._runs_in_numpy(obs):
            return in_chunks(self.forward, obs)
        if not self._placement.gpus:
            return self.forward(obs)
        numbers = sum(math.prod(leaf.shape) for leaf in self._observations.leaves)
        return in_chunks(self.forward, obs, max(_NUMBERS_AT_A_TIME // numbers, 1))

    def outputs(self, batch: SampleBatch) -> tuple[Any, ...]:
        """The distribution inputs and the values of all the rows of a batch."""
        obs = batch[SampleBatch.OBS]
        if self.recurrence is None:
            return self._forward_in_chunks(obs)
        columns = {name: batch[name] for name in self.recurrence.input_columns}
        columns[SampleBatch.OBS] = self.normalize(obs)
        return Sequences(batch, self.recurrence.num_states).run_all(self._run_sequences, columns)

    def _run_sequences(self, columns: Mapping[str, Nest], state: Any, lengths: np.ndarray) -> Any:
        if self._runs_in_numpy(columns):
            return self._run_in_numpy(columns, state)
        return self.eager_function()((columns, state, lengths))

    def in_backend(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        """Calls `function` on the arrays as tensors, with no gradient, and returns arrays."""
        with self.backend.acting(self.model):
            tensors = [self.backend.to_tensors(nest, self.model) for nest in arrays]
            results = function(*tensors)
        return results if _has_tensors(arrays) else self.backend.to_arrays(results)

    def add_weights(self, weights: Mapping[str, np.ndarray], trained: bool = True) -> None:
        self.backend.weights.add(self.model, weights, trained)

    def tensors(self) -> dict[str, Tensor]:
        """The added weights by name. For the default model, its own too."""
        return self.backend.weights.added(self.model)

    def with_tensors(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        """`function(tensors(), *arrays)`, from arrays to arrays."""
        if self._runs_in_numpy(arrays):
            return function(self.model.arrays(), *arrays)
        return self.in_backend(lambda *given: function(self.tensors(), *given), *arrays)

    def get_weights(self, copy: bool = True) -> Arrays:
        """The model's weights, buffers and attributes, and the normalisers' moments."""
        attributes = self.buffers.attributes.get() if self.buffers else {}
        own = self.backend.weights.read(self.model, copy)
        return own | attributes | self.normalizers.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes all of them, or raises and takes none."""
        own = {**self.backend.weights.shapes(self.model), **self.normalizers.get_weights()}
        if not isinstance(weights, Mapping):
            raise TypeError(f"Wanted weights as a dictionary of arrays, not {describe(weights)}.")
        if self.buffers:
            weights = self.backend.state.as_weights(weights)
        fitting = fitting_weights(weights, own, self.backend.to_arrays)
        if self.buffers:
            self.buffers.attributes.set(weights, is_whole=True)
        self.backend.weights.write(self.model, fitting)
        self.normalizers.set_weights(fitting)

    def copy_of_model(self) -> Any:
        """Another model with the same weights and attributes."""
        other = self._new_model()
        self.backend.weights.write(other, self.backend.weights.read(self.model))
        if self.buffers:
            self._attributes_of(other).set(self.buffers.attributes.get())
        return other

    def _new_model(self) -> Any:
        other = ModelRunner(*self._arguments, self._placement)
        other._trial()
        return other.model

    def _attributes_of(self, model: Any) -> ModelAttributes:
        return ModelAttributes(model, self.backend, lambda: None, 0, is_random=False)

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint needs of a user's model besides its weights."""
        if not self.buffers:
            return {}
        unchanged = self.buffers.attributes.unchanged()
        return {"trainable": self.buffers.get_trainable(), "unchanged_attributes": unchanged}

    def weights_to_restore(self, state: Mapping[str, Any]) -> Arrays:
        """The saved weights, less the attributes that a constructor makes from its settings."""
        weights = state["weights"]
        if not self.buffers:
            return weights
        names = state.get("unchanged_attributes", ())
        own = self.buffers.attributes.as_made(
            names, weights, lambda: self._attributes_of(self._new_model())
        )
        return {name: weight for name, weight in weights.items() if name not in own}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Completes a restore, once the state's weights have been set."""
        if self.buffers:
            self.buffers.attributes.reset(keeping=state["weights"])
            self.buffers.set_trainable(state.get("trainable", {}))


def _has_tensors(nest: Nest) -> bool:
    return type(nest) is not np.ndarray and any(map(is_tensor, leaves(nest)))


def in_chunks(function: Callable[[Nest], Nest], obs: Nest, rows: int = _ROWS_AT_A_TIME) -> Nest:
    """`function(obs)`, computed on so many rows at a time."""
    obs = np.asarray(obs) if type(obs) is list else obs
    starts = range(0, len(leaves(obs)[0]), rows)
    if len(starts) <= 1:
        return function(obs)
    chunks = [function(take_rows(obs, slice(at, at + rows))) for at in starts]
    return map_leaves(lambda *parts: None if parts[0] is None else concat_columns(parts), *chunks)


def fitting_weights(
    given: Mapping[str, Any], own: Mapping[str, Any], to_array: Callable[[Any], Any]
) -> Arrays:
    """`given` as numeric arrays under the names of `own`, less attributes, which come and go."""
    own = {name: weight for name, weight in own.items() if not name.startswith(ATTRIBUTE)}
    given = {name: w for name, w in given.items() if not str(name).startswith(ATTRIBUTE)}
    if given.keys() != own.keys():
        # PyTorch's data-parallel wrappers put `module.` before each name that they save.
        renamed = {str(name).removeprefix("module."): array for name, array in given.items()}
        if len(renamed) == len(given) and len(renamed.keys() & own) > len(given.keys() & own):
            given = renamed
        # PyTorch's batch norm has this count, and Keras's has none.
        count = "num_batches_tracked"
        kept = {n: w for n, w in given.items() if n in own or not str(n).endswith(count)}
        given = {name: np.array(0) for name in own if name.endswith(count)} | kept
    check_same_arrays(given, own, "weights")
    arrays = {name: np.asarray(to_array(given[name])) for name in own}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise ValueError(f"The weight {name} must hold numbers, not {describe(given[name])}.")
    return arrays
