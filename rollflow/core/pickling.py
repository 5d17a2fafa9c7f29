"""Pickles that hold no code, and loading them without running any that they name.

Loading has two passes. The first only records what the pickle asks for. The second builds the
objects, and checks each name and each call against a `Trust`.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import hashlib
import importlib
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from rollflow.core.trust import (
    EVERYTHING,
    Trust,
    Unloadable,
    Untrusted,
    is_users,
    is_users_module,
    package_of,
    path_of,
)

Reference = Callable[[Any], Any]
"""Gives the name under which an object is saved in place of its contents, or None."""

_UNSET = object()
_LARGEST_BASE_BYTES = 2**20


def _class_named(path: str) -> None:
    """In a pickle, stands for a class that no module has as an attribute."""


def _function_from(path: str, code: str, defaults: Any, closure: Any) -> None:
    """In a pickle, stands for a function that is made again from the program's own code."""


def _view_of(base: np.ndarray, offset: int, shape: Any, strides: Any) -> None:
    """In a pickle, stands for an array that shares another's memory."""


class _Pickler(pickle.Pickler):
    """Saves a local class or function by its name, where `cloudpickle` would save its code."""

    def __init__(self, file: Any, reference: Reference | None = None, **options: Any) -> None:
        super().__init__(file, 5, **options)
        self._reference = reference
        # A digest goes by an array's contents alone.
        self._keeps_views = reference is not None and "buffer_callback" not in options

    def persistent_id(self, value: Any) -> Any:
        return self._reference(value) if self._reference else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            is_found = _is_global(value) and package_of(value) != "rollflow"
            return NotImplemented if is_found else (_class_named, (path_of(value),))
        if isinstance(value, types.FunctionType) and not _is_global(value):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            path = f"{value.__module__}:{value.__code__.co_qualname}"
            return _function_from, (path, code_digest(value.__code__), defaults, closure)
        if type(value) is np.ndarray and self._keeps_views and self._is_a_view(value):
            offset = value.ctypes.data - value.base.ctypes.data  # type: ignore[union-attr]
            return _view_of, (value.base, offset, value.shape, value.strides)
        if is_ez_pickle(value):
            name = type(value).__name__
            raise pickle.PicklingError(f"pickling {name} keeps only its constructor's arguments")
        return NotImplemented

    def _is_a_view(self, array: np.ndarray) -> bool:
        base = array.base
        if type(base) is not np.ndarray or not base.flags.c_contiguous:
            return False
        is_cheap = base.nbytes <= _LARGEST_BASE_BYTES or self.persistent_id(base) is not None
        is_alike = base.dtype == array.dtype and not base.dtype.hasobject
        return is_cheap and is_alike and array.size > 0


def is_ez_pickle(value: Any) -> bool:
    """Whether it is an `EzPickle` of Gymnasium or Gym, as MuJoCo's and Box2D's environments are."""
    return any(kind.__name__ == "EzPickle" for kind in type(value).__mro__)


def _is_global(value: Any) -> bool:
    found = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def text_digest(text: str) -> str:
    """Returns a short hash of a text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def code_digest(code: Any) -> str:
    """Returns a short hash of a code object, which does not depend on where it is in its file."""
    constants = [c for c in code.co_consts if isinstance(c, int | float | str | bytes | None)]
    return text_digest(repr((code.co_code, code.co_names, constants)))


def dumps(value: Any, reference: Reference | None = None) -> bytes:
    """Returns a pickle for `Pickled` to load."""
    _Pickler(file := io.BytesIO(), reference).dump(value)
    return file.getvalue()


def digest(value: Any, reference: Reference | None = None) -> tuple[str, int]:
    """Returns a hash of the value that is the same in every process, and its pickle's size."""
    hashed, size = hashlib.sha256(), 0

    def write(data: Any) -> None:
        nonlocal size
        size += len(data := data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        hashed.update(data)

    def in_order(part: Any) -> Any:
        if (name := reference(part) if reference else None) is not None:
            return name
        if type(part) in (set, frozenset):  # The order of a set differs between processes.
            return " ".join(sorted(digest(item, reference)[0] for item in part))
        return None

    _Pickler(types.SimpleNamespace(write=write), in_order, buffer_callback=write).dump(value)
    return hashed.hexdigest()[:16], size


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A pickle, and what it may name. One that was made in this run may name anything."""

    data: bytes
    trust: Trust = EVERYTHING

    def load(self, resolve: Callable[[Any], Any] | None = None) -> Any:
        """Returns the value. `resolve` gives the object for a name that a `Reference` gave."""
        return Builder(self.trust, resolve).build(self.recorded())

    def recorded(self) -> Any:
        """Returns the value's plain containers, with a record in place of each other object."""
        try:
            return _Recorder(io.BytesIO(self.data)).load()
        except Exception as error:
            raise Unloadable(f"its pickle cannot be read ({error!r})") from error


@dataclasses.dataclass(eq=False)
class _Referred:
    name: Any


class _Record:
    """Stands in for an object during the first pass, and notes all that the pickle does to it.

    Each name in the pickle stands for a subclass, whose `path` is that name.
    """

    path: ClassVar[str]
    arguments: Any
    keywords: dict[str, Any]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any = _UNSET
    was_called = False

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls.path == path_of(_class_named):
            return _record_type(arguments[0])
        if cls.path.startswith("cloudpickle"):
            return _from_cloudpickle(cls.path.partition(":")[2], arguments)
        record = super().__new__(cls)
        record.arguments, record.keywords, record.items, record.pairs = arguments, keywords, [], []
        return record

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.was_called = True

    def __call__(self, *arguments: Any) -> Any:
        return _record_type("builtins:call")(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: Any) -> None:
        self.items += items


def _record_type(path: str) -> type[_Record]:
    return type("Record", (_Record,), {"path": str(path)})


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _record_type(f"{module}:{name}")

    def persistent_load(self, name: Any) -> Any:
        return _Referred(name)


def _load_storage(data: bytes) -> Any:
    """Loads a tensor's memory on the GPU that it was on, or on the CPU if that is missing."""
    torch = importlib.import_module("torch")
    gpus = {f"cuda:{index}" for index in range(torch.cuda.device_count())}
    return torch.load(
        io.BytesIO(data),
        lambda storage, place: None if place in gpus else storage,
        weights_only=True,
    )


def _from_cloudpickle(name: str, arguments: Any) -> Any:
    """Reads a call of one of cloudpickle's helpers, taking names and never code from it."""
    match name:
        case "_make_skeleton_class":
            return _record_type(f"{arguments[3].get('__module__')}:{arguments[1]}")
        case "_make_skeleton_enum":
            return _record_type(f"{arguments[4]}:{arguments[2]}")
        case "_builtin_type":
            return _record_type(f"types:{arguments[0]}")
        case "_make_cell":
            return arguments[0]
        case "_make_function":
            return _record_type(path_of(_function_from))(arguments[0])
        case "_function_setstate":
            function, (_, slots) = arguments
            code = function.arguments[0].arguments
            parts = types.SimpleNamespace(co_code=code[6], co_consts=code[7], co_names=code[8])
            defaults = slots["__defaults__"], slots["__kwdefaults__"]
            path, closure = f"{slots['__module__']}:{code[12]}", slots["__closure__"] or ()
            function.arguments = path, code_digest(parts), defaults, closure
        case "subimport" | "dynamic_subimport":
            return _record_type(f"{arguments[0]}:__name__")
    return None


class Builder:
    """Builds what `Pickled.recorded` gave, all of it or part by part."""

    def __init__(self, trust: Trust, resolve: Callable[[Any], Any] | None = None) -> None:
        self._trust, self._resolve = trust, resolve
        self._built: dict[int, Any] = {}
        self._find = functools.cache(trust.find)
        self._functions_of = functools.cache(_functions_of)
        self._kept: list[Any] = []

    def build(self, recorded: Any) -> Any:
        """Returns the real value. Raises `Untrusted`, or `Unloadable` for any other failure."""
        self._kept.append(recorded)  # So that no id is used again.
        count = len(self._built)
        try:
            return self._build(recorded)
        except Exception as error:
            while len(self._built) > count:  # They may be half built.
                self._built.popitem()
            if isinstance(error, Untrusted | Unloadable):
                raise
            raise Unloadable(f"unpickling it failed with {error!r}") from error

    def _build(self, value: Any) -> Any:
        kind, key = type(value), id(value)
        if key in self._built:
            return self._built[key]
        if kind is list:
            built: list[Any] = self._built.setdefault(key, [])
            built += map(self._build, value)
            return built
        if kind is dict:
            filled: dict[Any, Any] = self._built.setdefault(key, {})
            filled.update((self._build(k), self._build(v)) for k, v in value.items())
            return filled
        if kind in (tuple, set, frozenset):
            return self._built.setdefault(key, kind(map(self._build, value)))
        if kind is _Referred and self._resolve is not None:
            return self._resolve(value.name)
        if isinstance(value, type) and issubclass(value, _Record):
            return self._find(value.path)
        return self._build_object(value) if isinstance(value, _Record) else value

    def _build_object(self, record: _Record) -> Any:
        built = self._built.setdefault(id(record), self._create(record))
        if record.items:
            built.extend(map(self._build, record.items))
        for key, value in record.pairs:
            built[self._build(key)] = self._build(value)
        if record.state is not _UNSET:
            _set_state(built, self._build(record.state))
        if isinstance(built, np.dtype):  # Forged flags could pass bytes off as pointers.
            built = np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(built))
            self._built[id(record)] = built
        return built

    def _create(self, record: _Record) -> Any:
        path, arguments = type(record).path, record.arguments
        if path == path_of(_function_from):
            return self._function(*self._build(arguments))
        if path == path_of(_view_of):
            base, offset, shape, strides = self._build(arguments)
            # NumPy checks the bounds, and `view` refuses an array of objects.
            return np.ndarray(shape, base.dtype, base.reshape(-1).view(np.uint8), offset, strides)
        if path == "builtins:call":
            return self._call_result(*arguments)
        if path == "builtins:getattr":
            return self._method(*self._build(arguments))
        if path == "types:MethodType":
            return types.MethodType(*self._build(arguments))
        if path == "torch.storage:_load_from_bytes":  # Its own would unpickle anything.
            return _load_storage(arguments[0])
        found = self._find(path)
        if record.was_called and not self._trust.may_call(path, found):
            raise Untrusted(path)
        # With these arguments, the first would read memory and the second call a function.
        is_array = isinstance(found, type) and issubclass(found, np.ndarray)
        if is_array or (found is iter and len(arguments) > 1):
            raise Untrusted(path)
        arguments = self._build(arguments)
        if not record.was_called:
            return found.__new__(found, *arguments, **self._build(record.keywords))
        # Its helpers call the functions that they are given.
        functions = filter(callable, arguments) if path.startswith("numpy.random") else ()
        if any(package_of(function) != "numpy" for function in functions):
            raise Untrusted(path)
        return found(*arguments)

    def _call_result(self, method: Any, *arguments: Any) -> Any:
        """Calls the method by which a class, such as `ZoneInfo`, is rebuilt."""
        owner, name = self._build(method.arguments)
        path = f"{path_of(owner)}.{name}"
        if path != "zoneinfo:ZoneInfo._unpickle" and not self._trust.is_given(path):
            raise Untrusted(path)
        return getattr(owner, name)(*self._build(arguments))

    def _method(self, owner: Any, name: str) -> Any:
        """Returns a bound method, or a member of a class such as an enum."""
        kind = owner if isinstance(owner, type) else type(owner)
        path = f"{path_of(kind)}.{name}"
        member = inspect.getattr_static(kind, name)
        is_known = is_users(member) or self._trust.uses_module(getattr(member, "__module__", None))
        is_safe = is_known and not name.startswith("__")
        if is_safe or kind.__module__.startswith("numpy.random") or self._trust.is_given(path):
            return getattr(owner, name)
        raise Untrusted(path)

    def _function(self, path: str, wanted: str, defaults: Any, closure: Any) -> Any:
        """Makes a local function again, from the program's code whose digest is `wanted`."""
        module, _, name = path.partition(":")
        is_loaded = module in sys.modules or any(self._functions_of(module))
        is_known = (is_loaded and is_users_module(module)) or self._trust.uses_module(module)
        if not is_known and not self._trust.is_given(path):
            raise Untrusted(path)
        for function in self._functions_of(module):
            if function.__qualname__ == name and "<" not in name:
                return function
            for code in _nested_code(function.__code__):
                if code.co_qualname == name and code_digest(code) == wanted:
                    cells = tuple(map(types.CellType, closure))
                    made = types.FunctionType(code, function.__globals__, None, defaults[0], cells)
                    made.__kwdefaults__ = defaults[1]
                    return made
        raise Unloadable(f"this program has no {path} with the same code")


def _functions_of(module: str) -> list[types.FunctionType]:
    """Returns a module's live functions, even where Ray has sent them without their module."""
    functions = (value for value in gc.get_objects() if type(value) is types.FunctionType)
    return [function for function in functions if function.__globals__.get("__name__") == module]


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, type | types.FunctionType | types.MethodType):
        raise Unloadable("it would change a class or a function")
    if hasattr(type(target), "__setstate__"):
        type(target).__setstate__(target, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)
