"""RLlib's packed columns: the base64 of an LZ4 frame of a pickle.

A pickle can call anything. Here it gets stand-ins for NumPy's few names, which can only make arrays
of numbers, and no other name at all.
"""

import base64
import io
import itertools
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollflow.core.imports import import_extra
from rollflow.core.nests import Nest

LARGEST_COLUMN = 2**30
_MOST_OPERATIONS = 100_000
_MOST_ARRAYS = 1000


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not (isinstance(code, str) and code[:1] in "biuf" and code[1:].isdecimal()):
            raise ValueError("a packed column holds something other than numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, is_fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C").array


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: str, axes: Any = None) -> _Array:
    made = _Array()
    made.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if order == "F" else "C")
    made.array = made.array if axes is None else made.array.transpose(axes)
    return made


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = {"dtype": _Dtype, "ndarray": None, "_reconstruct": _Array}
        if module.partition(".")[0] != "numpy" or name not in (*known, "_frombuffer"):
            raise ValueError(f"a packed column names {module}.{name}, and may hold only arrays")
        # A new function each time, since a pickle can set the attributes of what it is given.
        make: Any = known.get(name, _from_buffer)
        return lambda *arguments: make(*arguments)


def unpacked(text: str) -> Nest:
    """Returns the array, or the dictionary or tuple of arrays, that a column's text holds."""
    frame = import_extra("lz4.frame", "offline", "A packed column").LZ4FrameDecompressor()
    pickled = frame.decompress(base64.b64decode(text), LARGEST_COLUMN)
    if not frame.eof:
        raise ValueError("a packed column is cut short, or unpacks to more than 1 GiB")
    for count, (operation, argument, _) in enumerate(pickletools.genops(pickled)):
        # The unpickler would allocate a table as large as any index that it is given.
        index: Any = argument if operation.name.endswith("PUT") else 0
        if max(count, index) > _MOST_OPERATIONS:
            raise ValueError("a packed column holds too many objects")
    return _arrays_in(_Unpickler(io.BytesIO(pickled)).load(), itertools.count())


def _arrays_in(value: Any, seen: Iterator[int]) -> Nest:
    if isinstance(value, _Array) and next(seen) < _MOST_ARRAYS:
        return value.array
    if not isinstance(value, dict | tuple | list) or next(seen) >= _MOST_ARRAYS:
        raise ValueError(f"a packed column must hold arrays, and at most {_MOST_ARRAYS:,}")
    if isinstance(value, dict):
        return {key: _arrays_in(part, seen) for key, part in value.items()}
    return tuple(_arrays_in(part, seen) for part in value)
