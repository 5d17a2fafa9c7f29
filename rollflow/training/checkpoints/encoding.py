"""Nested state as JSON plus arrays, so that the format depends on none of our classes' insides.

A part of a checkpoint is `<part>.json`, with its arrays in `<part>-<number>.safetensors`.
"""

import functools
import hashlib
import json
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from rollflow.batches import MultiAgentBatch, SampleBatch
from rollflow.core import pickling
from rollflow.core.paged_state import Pages
from rollflow.core.pickling import Pickled
from rollflow.core.ray_runtime import is_actor
from rollflow.core.trust import Trust, Unloadable
from rollflow.training.checkpoints.descriptions import import_path

_SAFETENSORS_TYPES = set(map(np.dtype, "?BHIQbhiqefd"))  # Booleans, integers and floats.
_BYTES_PER_FILE = 2**24
_ABSENT = object()


class Verbatim(dict[str, Any]):
    """JSON that is written just as it is."""


class Encoder:
    """Writes one part of a checkpoint.

    What is not plain data is tagged: `{"$": kind, "v": ...}`. Equal arrays are kept once.
    `write(role, data)` stores a file. `workers` are saved as their places in that list.
    """

    def __init__(
        self, part: str, write: Callable[[str, bytes], Any], workers: Sequence[Any] = ()
    ) -> None:
        self.unsaved: list[str] = []
        """The reason for each value that could not be encoded."""
        self._part, self._write = part, write
        self._places = {id(worker): place for place, worker in enumerate(workers)}
        self._names: dict[str, str] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._files = self._size = 0
        self._is_in_a_page = False

    def save(self, value: Any) -> None:
        """Writes the part's files, which hold this value."""
        data = self.encode(value)
        self._end_file()
        self._write(f"{self._part}.json", json.dumps(data, separators=(",", ":")).encode())

    def encode(self, value: Any) -> Any:
        """Returns the value as JSON data, and stores its arrays."""
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return tagged("float", repr(value))
        if value is None or kind in (bool, int, float, str, Verbatim):
            return value
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if kind is dict:
            return tagged("dict", self.encode([list(pair) for pair in value.items()]))
        if kind in (tuple, set):
            return tagged(kind.__name__, self.encode(list(value)))
        if kind is deque:
            return tagged("deque", self.encode([list(value), value.maxlen]))
        if kind is bytes:
            return tagged("bytes", self._stored(np.frombuffer(value, np.uint8)))
        is_array = kind is np.ndarray or isinstance(value, np.generic)
        if is_array and value.dtype in _SAFETENSORS_TYPES:
            return tagged("array" if kind is np.ndarray else "scalar", self._stored(value))
        if kind is SampleBatch:
            plain = value.to_numpy().decompress_if_needed()
            return tagged("batch", self.encode([dict(plain), plain._final_obs]))
        if kind is MultiAgentBatch:
            return tagged("multi_agent_batch", self.encode([value.policy_batches, value.count]))
        if kind is Pages:
            return tagged("pages", list(map(self._page, value)))
        if kind is Pickled:
            return tagged("pickled", self.encode(value.data))
        if id(value) in self._places or is_actor(value):
            return tagged("worker", self._places.get(id(value)))
        if callable(value) and (path := import_path(value)):
            return tagged("import", path)
        try:
            data = pickling.dumps(value)
        except Exception as error:
            self.unsaved.append(f"a {kind.__name__} cannot be pickled ({error})")
            return tagged("unsaved", self.unsaved[-1])
        return tagged("pickle", self.encode(data))

    def _page(self, page: Any) -> Any:
        """Encodes a page into files of its own, so that it can be read without the others."""
        self._end_file()
        self._is_in_a_page = True
        data = self.encode(page)
        self._is_in_a_page = False
        self._end_file()
        return data

    def _stored(self, value: Any) -> str:
        """Stores an array, and returns its name: `<file number>/<key>`."""
        array = np.asarray(value, order="C")
        key = str(len(self._arrays))
        name = f"{self._files}/{key}"
        if not self._is_in_a_page:
            digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
            if (earlier := self._names.setdefault(digest.hexdigest(), name)) != name:
                return earlier
        self._arrays[key] = array
        self._size += array.nbytes
        if self._size >= _BYTES_PER_FILE:
            self._end_file()
        return name

    def _end_file(self) -> None:
        if self._arrays:
            self._write(f"{self._part}-{self._files}.safetensors", safetensors.save(self._arrays))
            self._arrays, self._size, self._files = {}, 0, self._files + 1


def tagged(kind: str, value: Any) -> dict[str, Any]:
    """Returns the JSON that stands for a value of a kind that JSON lacks."""
    return {"$": kind, "v": value}


class Decoder:
    """Reads a part that an `Encoder` wrote, all of it or some. `read(role)` gives a file."""

    def __init__(
        self, part: str, read: Callable[[str], bytes], trust: Trust, workers: Sequence[Any] = ()
    ) -> None:
        self.data = json.loads(read(f"{part}.json"))
        """The part's JSON, still encoded."""
        self.left_out: list[str] = []
        """Each entry that could not be loaded, with the reason."""
        self._part = part
        self._arrays_in = functools.lru_cache(2)(lambda role: safetensors.load(read(role)))
        self._makers: Mapping[str, Callable[[Any], Any]] = {
            "float": float,
            "dict": dict,
            "tuple": tuple,
            "set": set,
            "deque": lambda parts: deque(*parts),
            "bytes": lambda name: self._array(name).tobytes(),
            "array": lambda name: self._array(name).copy(),
            "scalar": lambda name: self._array(name)[()],
            "values": lambda parts: np.array(*parts),
            "batch": lambda parts: SampleBatch(parts[0], final_obs=parts[1]),
            "multi_agent_batch": lambda parts: MultiAgentBatch(*parts),
            "worker": lambda place: workers[place] if place in range(len(workers)) else None,
            "import": trust.find,
            "pickled": lambda data: Pickled(data, trust),
            "pickle": lambda data: Pickled(data, trust).load(),
            "unsaved": _raise_unloadable,
        }

    def get(self, *keys: str) -> Any:
        """Decodes only what lies under these nested keys. Returns None if one is missing."""
        data = self.data
        for key in keys:
            data = (data or {}).get(key)
        return self.decode(data)

    def decode(self, data: Any, spare: Any = _ABSENT, path: str = "") -> Any:
        """Returns the value that some of the JSON stands for. Raises `Untrusted` or `Unloadable`.

        An entry that cannot be loaded is taken from the same place in `spare`, if that has it.
        """
        if isinstance(data, list):
            spares = dict(enumerate(spare)) if isinstance(spare, list) else {}
            return [
                self.decode(x, spares.get(i, _ABSENT), f"{path}{i}/") for i, x in enumerate(data)
            ]
        if not isinstance(data, dict):
            return data
        if "$" not in data:
            spares = spare if isinstance(spare, dict) else {}
            return {
                key: self._entry(x, spares.get(key, _ABSENT), path + key) for key, x in data.items()
            }
        if data["$"] == "pages":
            return Pages(len(data["v"]), lambda number: self.decode(data["v"][number]))
        return self._makers[data["$"]](self.decode(data["v"]))

    def _entry(self, data: Any, spare: Any, path: str) -> Any:
        try:
            return self.decode(data, spare, f"{path}/")
        except Unloadable as reason:
            if spare is _ABSENT:
                raise
            self.left_out.append(f"The checkpoint's {path} is left out, because {reason}.")
            return spare

    def _array(self, name: str) -> np.ndarray:
        number, _, key = name.rpartition("/")
        stem = f"{self._part}-{number}" if number else self._part
        return self._arrays_in(f"{stem}.safetensors")[key]


def _raise_unloadable(reason: str) -> None:
    raise Unloadable(reason)
