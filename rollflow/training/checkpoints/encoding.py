"""Nested state as JSON plus arrays, so that the format depends on none of our classes' insides."""

import hashlib
import math
import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollflow.batches import MultiAgentBatch, SampleBatch
from rollflow.core.ray_runtime import is_actor

_SAFETENSORS_TYPES = {
    np.dtype(name)
    for name in "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split()  # noqa: SIM905
}


class Encoder:
    """What is not plain data is tagged: `{"$": kind, "v": ...}`. Equal arrays are kept once.

    `workers` are saved as their places in that list.
    """

    def __init__(self, workers: Sequence[Any]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._places = {id(worker): place for place, worker in enumerate(workers)}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return _tagged("float", repr(value))
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if kind is dict:
            return _tagged("dict", self.encode([list(pair) for pair in value.items()]))
        if kind in (tuple, set):
            return _tagged(kind.__name__, self.encode(list(value)))
        if kind is deque:
            return _tagged("deque", self.encode([list(value), value.maxlen]))
        if kind is bytes:
            return _tagged("bytes", self._stored(np.frombuffer(value, np.uint8)))
        if (
            kind is np.ndarray or isinstance(value, np.generic)
        ) and value.dtype in _SAFETENSORS_TYPES:
            return _tagged("array" if kind is np.ndarray else "scalar", self._stored(value))
        if kind is SampleBatch:
            plain = value.copy(shallow=True).decompress_if_needed()
            return _tagged("batch", self.encode([dict(plain), plain._final_obs]))
        if kind is MultiAgentBatch:
            return _tagged("multi_agent_batch", self.encode([value.policy_batches, value.count]))
        if id(value) in self._places or is_actor(value):
            return _tagged("worker", self._places.get(id(value)))
        return _tagged("pickle", self.encode(cloudpickle.dumps(value)))

    def _stored(self, value: Any) -> str:
        array = np.asarray(value, order="C")  # No copy: it may be a whole replay buffer.
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        self.arrays[name := digest.hexdigest()[:24]] = array
        return name


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "v": value}


def decode(data: Any, arrays: Mapping[str, np.ndarray], workers: Sequence[Any]) -> Any:
    if isinstance(data, list):
        return [decode(item, arrays, workers) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, arrays, workers) for key, item in data.items()}
    makers: dict[str, Any] = {
        "float": float,
        "dict": dict,
        "tuple": tuple,
        "set": set,
        "deque": lambda parts: deque(*parts),
        "bytes": lambda name: arrays[name].tobytes(),
        "array": lambda name: arrays[name].copy(),
        "scalar": lambda name: arrays[name][()],
        "batch": lambda parts: SampleBatch(parts[0], final_obs=parts[1]),
        "multi_agent_batch": lambda parts: MultiAgentBatch(*parts),
        "worker": lambda place: workers[place] if place in range(len(workers)) else None,
        "pickle": pickle.loads,
    }
    return makers[data["$"]](decode(data["v"], arrays, workers))


def holds_a_pickle(data: Any) -> bool:
    if isinstance(data, dict):
        return data.get("$") == "pickle" or holds_a_pickle(list(data.values()))
    return isinstance(data, list) and any(map(holds_a_pickle, data))
