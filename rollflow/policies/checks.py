"""Checks that turn a silent mistake in a model, loss or batch into an error that names it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows
from rollflow.core.errors import ConfigError, check_same_arrays, describe
from rollflow.core.nests import Nest, named_leaves
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.statistics import GRADIENT_NORM
from rollflow.models.attributes import ATTRIBUTE

TRIAL_ROWS = 3
_BATCH_COUNT = "num_batches_tracked"


def trial_observations(layout: SpaceLayout) -> Nest:
    """`TRIAL_ROWS` blank observations, to try a model on."""
    blank = layout.empty(TRIAL_ROWS)
    for array, leaf in zip(blank, layout.leaves, strict=True):
        array[...] = getattr(leaf, "start", 0)
    return layout.unflatten(blank)


def check_model_outputs(policy: Any, run_model: Callable[[Any], Any]) -> None:
    """A value of shape [rows, 1] would broadcast against [rows] and train on nonsense."""
    inputs, values, *_ = run_model(trial_observations(policy.observation_layout))
    name = type(policy.model).__name__
    if np.shape(inputs) != (TRIAL_ROWS, policy.num_outputs):
        raise ConfigError(
            f"For {TRIAL_ROWS} rows, {name} gave outputs of shape {np.shape(inputs)}. "
            f"{policy.action_space} needs [rows, {policy.num_outputs}]."
        )
    if values is not None and np.shape(values) != (TRIAL_ROWS,):
        raise ConfigError(
            f"For {TRIAL_ROWS} rows, {name}.value_function() gave shape {np.shape(values)}. "
            "It must be [rows]."
        )


def check_loss(policy: Any, loss: Any) -> None:
    shape = getattr(loss, "shape", None)
    if shape is None or len(shape):
        got = describe(loss) if shape is None else f"shape {tuple(shape)}"
        raise TypeError(f"{type(policy).__name__}'s loss must be a scalar tensor, not {got}.")


def fitting_weights(
    given: Mapping[str, Any], own: Mapping[str, Any], to_array: Callable[[Any], Any]
) -> dict[str, np.ndarray]:
    """`given` as numeric arrays under the names of `own`.

    PyTorch's data-parallel wrappers put `module.` before each name that they save.
    A model's attributes are left out, since they may come and go.
    """
    own = {name: weight for name, weight in own.items() if not name.startswith(ATTRIBUTE)}
    if isinstance(given, Mapping):
        given = {name: w for name, w in given.items() if not str(name).startswith(ATTRIBUTE)}
    if isinstance(given, Mapping) and given.keys() != own.keys():
        renamed = {str(name).removeprefix("module."): array for name, array in given.items()}
        if len(renamed) == len(given) and len(renamed.keys() & own) > len(given.keys() & own):
            given = renamed
    if isinstance(given, Mapping):  # PyTorch's batch norm has this count, and Keras's has none.
        kept = {n: w for n, w in given.items() if n in own or not str(n).endswith(_BATCH_COUNT)}
        given = {name: np.array(0) for name in own if name.endswith(_BATCH_COUNT)} | kept
    check_same_arrays(given, own, "weights")
    arrays = {name: np.asarray(to_array(given[name])) for name in own}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise ValueError(f"The weight {name} must hold numbers, not {describe(given[name])}.")
    return arrays


def non_finite_source(batch: SampleBatch, statistics: Sequence[str]) -> str:
    """The earliest sign of a non-finite gradient: in a column, else in a term of the loss."""
    for column in batch:
        for name, leaf in named_leaves(column, batch[column]):
            if len(rows := non_finite_rows(np.asarray(leaf))):
                workers = batch.get(SampleBatch.WORKER_INDEX)
                origin = "" if workers is None else f", from worker {workers[rows[0]]}"
                return f"column {name!r} holds a NaN or an infinity at row {rows[0]}{origin}"
    if terms := [name for name in statistics if not name.endswith(GRADIENT_NORM)]:
        return f"the batch is finite, but the loss's {', '.join(terms)} came out NaN or infinite"
    return "the batch and the loss are finite, so look in the loss for a sqrt or log at 0"
