"""RLlib's preprocessing, which makes one flat array of an observation, and its undoing."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError, brief
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.rllib.spaces import RepeatedValues, for_both_libraries, kind_of
from rollflow.tensors import ops

PREPROCESSORS = Registry("preprocessor")
_NESTED = "Dict", "Tuple", "Repeated"


class Preprocessor:
    """The base of preprocessors. A subclass defines `_init_shape` and `transform`."""

    def __init__(self, obs_space: Any, options: Config | None = None) -> None:
        self._obs_space, self._options = obs_space, options or {}
        self.shape = tuple(self._init_shape(obs_space, self._options))
        self.size = math.prod(self.shape)

    def _init_shape(self, obs_space: Any, options: Config) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _init_shape.")

    def transform(self, observation: Any) -> np.ndarray:
        """Returns one observation as an array of `shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define transform.")

    @property
    def observation_space(self) -> Any:
        """The space of its results, with the one that it was given as `original_space`."""
        space: Any = spaces.Box(-np.inf, np.inf, self.shape, np.float32)
        space.original_space = self._obs_space
        return for_both_libraries(space)


class NoPreprocessor(Preprocessor):
    """Leaves an observation as it is."""

    def _init_shape(self, obs_space: Any, options: Config) -> Any:
        return obs_space.shape or ()

    def transform(self, observation: Any) -> Any:
        return observation

    @property
    def observation_space(self) -> Any:
        return for_both_libraries(self._obs_space)


class FlatteningPreprocessor(Preprocessor):
    """Joins an observation's leaves in one row, with categories one-hot."""

    def _init_shape(self, obs_space: Any, options: Config) -> Any:
        return (_size(obs_space),)

    def transform(self, observation: Any) -> np.ndarray:
        row = np.zeros(self.size, np.float32)
        try:
            _write(self._obs_space, observation, row, 0)
        except (ValueError, TypeError, LookupError) as error:
            raise ConfigError(
                f"The observation {brief(observation)} does not fit {self._obs_space}: {error}."
            ) from None
        return row


def _parts(space: Any) -> list[tuple[Any, Any]]:
    is_dict = kind_of(space) == "Dict"
    return sorted(space.spaces.items()) if is_dict else list(enumerate(space.spaces))


def _size(space: Any) -> int:
    match kind_of(space):
        case "Dict" | "Tuple":
            return sum(_size(part) for _, part in _parts(space))
        case "Repeated":
            return 1 + space.max_len * _size(space.child_space)
        case "Discrete":
            return int(space.n)
        case "MultiDiscrete":
            return int(np.sum(space.nvec))
    return math.prod(space.shape)


def _write(space: Any, value: Any, row: np.ndarray, at: int) -> int:
    """Writes `value` into a row of zeros from `at` on, and returns where it ends."""
    match kind := kind_of(space):
        case "Dict" | "Tuple":
            for key, part in _parts(space):
                at = _write(part, value[key], row, at)
            return at
        case "Repeated":
            if len(value) > space.max_len:
                raise ValueError(f"a list has {len(value)} items")
            row[at], place = len(value), at + 1
            for item in value:
                place = _write(space.child_space, item, row, place)
            return at + _size(space)
        case "Discrete" | "MultiDiscrete":
            sizes = np.ravel(space.n if kind == "Discrete" else space.nvec)
            chosen = np.ravel(value) - np.ravel(getattr(space, "start", 0))
            for index, size in zip(chosen.tolist(), sizes.tolist(), strict=True):
                if not 0 <= index < size or index % 1:
                    raise ValueError(f"{value} is outside {space}")
                row[at + int(index)], at = 1, at + size
            return at
    end = at + _size(space)
    row[at:end] = np.reshape(value, end - at)
    return end


def get_preprocessor(space: Any) -> type[Preprocessor]:
    """Returns the class of the preprocessor for this space."""
    is_flattened = kind_of(space) in (*_NESTED, "Discrete", "MultiDiscrete")
    return FlatteningPreprocessor if is_flattened else NoPreprocessor


def preprocessor_for(space: Any, model: Config) -> Preprocessor | None:
    """Returns the preprocessor that `model`'s settings ask for, or None if there is nothing to do.

    `space` may be the result of one already.
    """
    original = getattr(space, "original_space", space)
    if custom := model.get("custom_preprocessor"):
        return PREPROCESSORS.resolve(custom)(original, model)
    kind = get_preprocessor(original)
    if kind is NoPreprocessor or (model.get("_disable_preprocessor_api") and original is space):
        return None
    return kind(original, model)


def restore_original_dimensions(obs: Any, obs_space: Any, tensorlib: Any = None) -> Any:
    """Returns flat rows in their space's structure. Categories stay one-hot."""
    original = getattr(obs_space, "original_space", None)
    is_flat = not isinstance(obs, dict | tuple | list | RepeatedValues)
    if is_flat and kind_of(original) in _NESTED and obs_space.shape == (_size(original),):
        return _unpacked(obs, original)
    return obs


def _unpacked(rows: Any, space: Any) -> Any:
    leading = tuple(rows.shape[1:-1])
    match kind := kind_of(space):
        case "Dict" | "Tuple":
            parts, at = {}, 0
            for key, part in _parts(space):
                parts[key] = _unpacked(rows[..., at : (at := at + _size(part))], part)
            return parts if kind == "Dict" else list(parts.values())
        case "Repeated":
            shape = (-1, *leading, space.max_len, _size(space.child_space))
            values = _unpacked(ops.reshape(rows[..., 1:], shape), space.child_space)
            return RepeatedValues(values, rows[..., 0], space.max_len)
        case "Discrete" | "MultiDiscrete":
            return rows
    return ops.reshape(rows, (-1, *leading, *space.shape))
