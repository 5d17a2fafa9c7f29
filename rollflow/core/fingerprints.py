"""Noticing that an object's attributes have changed, without keeping copies of them."""

import functools
import hashlib
import inspect
import itertools
import random
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

# Enough for a small network. Past these, a change goes unnoticed rather than costing time.
_DEEPEST = 12
_MOST_PARTS = 20_000
# Objects of these libraries are connections to the rest of a run, not an owner's own state.
_CONNECTIONS = {"rollflow", "ray", "queue", "threading", "logging"}


def fingerprints(
    owner: Any, skipping: Collection[int] = (), opaque: tuple[type, ...] = ()
) -> dict[str, str]:
    """A digest of each attribute's contents, the same in every process.

    It does not look inside objects whose ids are in `skipping`, or whose types are `opaque`.
    """
    digests = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        digest = hashlib.sha256()
        parts = _parts(value, {id(owner), *skipping}, opaque, 0)
        for part in itertools.islice(parts, _MOST_PARTS):
            digest.update(part if isinstance(part, bytes) else part.encode(errors="replace"))
        digests[name] = digest.hexdigest()[:12]
    return digests


def changed_attributes(owner: Any, before: Mapping[str, str]) -> list[str]:
    return [name for name, digest in fingerprints(owner).items() if digest != before.get(name)]


def _parts(
    value: Any, around: set[int], opaque: tuple[type, ...], depth: int
) -> Iterator[str | bytes]:
    yield type(value).__name__
    if isinstance(value, int | float | complex | str | bytes | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif id(value) not in around and depth < _DEEPEST and not isinstance(value, opaque):
        around.add(id(value))
        for part in _contents(value):
            yield from _parts(part, around, opaque, depth + 1)
        around.remove(id(value))


def _contents(value: Any) -> Any:
    if isinstance(value, type) or inspect.ismodule(value):
        return [value.__name__]
    if isinstance(value, dict):
        return [len(value), *value.items()]
    if isinstance(value, set | frozenset):
        return [len(value), *sorted(repr(item) for item in value if isinstance(item, int | str))]
    if isinstance(value, list | tuple | deque):
        return itertools.chain([len(value)], value)
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.isfunction(value):
        return value.__code__, value.__defaults__, value.__closure__
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if inspect.iscode(value):
        return value.co_code, value.co_consts, value.co_names
    libraries = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    if "torch" in libraries and hasattr(value, "data_ptr"):
        return [float(value.detach().double().sum())]
    return () if libraries & _CONNECTIONS else [getattr(value, "__dict__", None)]
