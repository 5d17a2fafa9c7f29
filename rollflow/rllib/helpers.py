"""The small functions that programs import from RLlib 1.x's `utils`."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tree

from rollflow.core.errors import ConfigError
from rollflow.core.nests import map_leaves
from rollflow.envs.spaces import as_gymnasium_space
from rollflow.learning.statistics import LEARNER_STATS_KEY
from rollflow.models import features
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

FLOAT_MIN, FLOAT_MAX = -3.4e38, 3.4e38
SMALL_NUMBER, LARGE_INTEGER = 1e-6, 100_000_000
MIN_LOG_NN_OUTPUT, MAX_LOG_NN_OUTPUT = -5, 2


class _Lazy(ModuleType):
    """A module that is imported when it is first used, since TensorFlow takes seconds to load."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lazy, (self.__name__,)


def try_import_tf(error: bool = False) -> tuple[Any, Any, Any]:
    """Returns `(tf.compat.v1, tf, 2)`, or three times None if TensorFlow is not installed."""
    if importlib.util.find_spec("tensorflow") or (error and importlib.import_module("tensorflow")):
        return _Lazy("tensorflow.compat.v1"), _Lazy("tensorflow"), 2
    return None, None, None


def try_import_torch(error: bool = False) -> tuple[Any, Any]:
    """Returns `(torch, torch.nn)`."""
    return importlib.import_module("torch"), importlib.import_module("torch.nn")


def override(base: type) -> Callable[[Any], Any]:
    """Returns a decorator that changes nothing."""
    return lambda method: method


def annotation(*given: Any, **_: Any) -> Any:
    """A decorator that changes nothing, with arguments or without."""
    return given[0] if given and callable(given[0]) else lambda marked: marked


def force_list(elements: Any = None, to_tuple: bool = False) -> Any:
    """Returns a list or a tuple as it is, None as an empty one, and anything else as one item."""
    items = (
        elements if isinstance(elements, list | tuple) else [] if elements is None else [elements]
    )
    return tuple(items) if to_tuple else list(items)


def convert_to_torch_tensor(x: Any, device: Any = None) -> Any:
    """Returns nested arrays as tensors, with doubles as floats."""
    torch = try_import_torch()[0]

    def convert(leaf: Any) -> Any:
        if leaf is None or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            return leaf
        tensor = leaf if torch.is_tensor(leaf) else torch.from_numpy(np.array(leaf))
        return (tensor.float() if tensor.dtype == torch.double else tensor).to(device)

    return tree.map_structure(convert, dict(x) if isinstance(x, Mapping) else x)


def convert_to_numpy(x: Any, **_: Any) -> Any:
    """Returns nested tensors of either framework as arrays."""

    def convert(leaf: Any) -> Any:
        leaf = leaf.detach().cpu() if hasattr(leaf, "detach") else leaf
        return leaf.numpy() if hasattr(leaf, "numpy") else leaf

    return map_leaves(convert, x)


def make_tf_callable(session: Any = None, dynamic_shape: bool = False) -> Callable[[Any], Any]:
    """Returns a decorator that gives a function of tensors arrays, and takes arrays from it."""
    to_tensor = try_import_tf()[1].convert_to_tensor
    return lambda function: lambda *given: convert_to_numpy(function(*map(to_tensor, given)))


def explained_variance(y: Tensor, pred: Tensor) -> Tensor:
    """Returns the share of the variance of `y` that `pred` explains, from -1 to 1."""
    variances = [ops.mean((x - ops.mean(x)) ** 2) for x in (y - pred, y)]
    return ops.maximum(1 - variances[0] / (variances[1] + 1e-8), -1.0)


def huber_loss(x: Tensor, delta: float = 1.0) -> Tensor:
    """Returns half the square of each entry up to `delta`, and a straight line beyond."""
    near = ops.clip(x, -delta, delta)
    return near * (x - 0.5 * near)


def l2_loss(x: Tensor) -> Tensor:
    """Returns half the sum of squares."""
    return ops.sum_last(ops.reshape(x * x, (-1,))) / 2


def sequence_mask(
    lengths: Tensor, maxlen: Any = None, dtype: Any = None, time_major: bool = False
) -> Tensor:
    """Returns, as [sequences, steps], which steps are within each sequence's length."""
    mask = (
        ops.arange(lengths, int(ops.amax(lengths) if maxlen is None else maxlen))[None]
        < lengths[:, None]
    )
    mask = ops.transpose(mask, (1, 0)) if time_major else mask
    return mask if dtype is None else mask.to(dtype)


def one_hot_in_space(x: Tensor, space: Any) -> Tensor:
    """Returns the categories of a `Discrete` or `MultiDiscrete` space one-hot."""
    return features.as_vector(as_gymnasium_space(space), x)


def one_hot(x: Any, depth: int = 0, on_value: float = 1.0, off_value: float = 0.0) -> np.ndarray:
    """Returns integers with a new last axis, on which each is one-hot."""
    x = np.asarray(convert_to_numpy(x), int)
    return np.where(x[..., None] == np.arange(depth or x.max() + 1), on_value, off_value)


def softmax(x: Any, axis: int = -1, epsilon: float | None = None) -> np.ndarray:
    """Returns the probabilities of these logits, none below `epsilon`."""
    shares = np.exp(x - np.max(x, axis, keepdims=True))
    return np.maximum(shares / shares.sum(axis, keepdims=True), epsilon or SMALL_NUMBER)


def get_learner_stats(grad_info: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the statistics in one policy's `info`, or in each policy's."""
    if LEARNER_STATS_KEY in grad_info:
        return grad_info[LEARNER_STATS_KEY]
    return {name: info[LEARNER_STATS_KEY] for name, info in grad_info.items()}


class Filter:
    """The base of RLlib's observation filters. One of a user's own is refused."""


def check(
    x: Any, y: Any, decimals: int = 5, atol: Any = None, rtol: Any = None, false: bool = False
) -> None:
    """Asserts that two nested values are nearly equal or, with `false`, that they are not."""
    tolerances = (
        {"atol": atol or 0, "rtol": rtol or 1e-7}
        if atol or rtol
        else {"atol": 1.5 * 10**-decimals, "rtol": 0}
    )

    def compare(first: Any, second: Any) -> None:
        if isinstance(first, Mapping):
            assert first.keys() == second.keys(), f"{first} and {second} have other keys."
            for key in first:
                compare(first[key], second[key])
        elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
            assert len(first) == len(second), f"{first} and {second} have other lengths."
            for pair in zip(first, second, strict=True):
                compare(*pair)
        elif np.asarray(first := convert_to_numpy(first)).dtype.kind in "biuf":
            np.testing.assert_allclose(
                np.asarray(first, float), convert_to_numpy(second), **tolerances
            )
        else:
            np.testing.assert_array_equal(first, second)

    try:
        compare(x, y)
    except AssertionError:
        if not false:
            raise
    else:
        assert not false, f"{x} and {y} are the same."


def check_learning_achieved(tune_results: Any, min_reward: float, evaluation: bool = False) -> None:
    """Raises `ValueError` unless some trial's last mean return is at least `min_reward`."""
    results = (trial.last_result for trial in tune_results.trials)
    means = [(r["latest_evaluation"] if evaluation else r)["episode_reward_mean"] for r in results]
    if not any(mean >= min_reward for mean in means):
        raise ValueError(f"No trial reached {min_reward}. Their last mean returns are {means}.")


def framework_iterator(
    config: dict[str, Any] | None = None,
    frameworks: str | Sequence[str] = ("tf2", "torch"),
    session: bool = False,
    **_: Any,
) -> Iterator[Any]:
    """Yields each of `frameworks` that is installed, after setting it in `config`."""
    if session:
        raise ConfigError("There are no TensorFlow 1 sessions. Leave 'session' out.")
    for framework in force_list(frameworks):
        if framework == "torch" or try_import_tf()[1]:
            (config if config is not None else {})["framework"] = framework
            yield framework
