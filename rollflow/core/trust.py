"""Which classes and functions a checkpoint may name.

A checkpoint comes from outside, so a name in it is never imported unless it is trusted. By default
it may name plain data types, Rollflow's own types, and what the running program already uses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rollflow.core.errors import CheckpointError, ConfigError, describe

# Calling one of these only builds a value. `*` stands for every class of a module or a package.
_PLAIN_DATA = {
    "builtins": "bool bytearray bytes complex dict enumerate float frozenset int iter list object "
    "range reversed set slice str tuple zip",
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "itertools": "count cycle",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "random": "Random",
    "re": "_compile",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "numpy": "bool complex64 complex128 dtype float16 float32 float64 int8 int16 int32 int64 "
    "ndarray uint8 uint16 uint32 uint64",
    "numpy.ma": "MaskedArray",
    "numpy.ma.core": "MaskedArray _mareconstruct",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.random": "*",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
    "gymnasium.spaces": "*",
    "pandas": "Categorical CategoricalDtype CategoricalIndex DataFrame DatetimeIndex "
    "DatetimeTZDtype Index MultiIndex RangeIndex Series StringDtype Timedelta TimedeltaIndex "
    "Timestamp",
    "pandas.arrays": "ArrowStringArray DatetimeArray StringArray TimedeltaArray",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.tslibs": "*",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.frame": "DataFrame",
    "pandas.core.indexes": "*",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.internals.managers": "*",
    "pandas.core.series": "Series",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias",
    "scipy.sparse": "*",
    "tensorflow.python.framework.ops": "convert_to_tensor",
    "torch": "Size bfloat16 bool device float16 float32 float64 int8 int16 int32 int64 uint8",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2",
    "torch.distributions": "*",
    "torch.nn.modules": "*",
    "torch.optim": "*",
    "rollflow.batches": "*",
    "rollflow.workers.policy_specs": "PolicySpec",
}
# Functions that an object may hold. They only compute, and loading never calls them.
_PURE_FUNCTIONS = {
    "builtins": "abs all any len max min pow round sorted sum",
    "numpy": "argmax argmin clip max mean median min ones std sum var zeros",
    "numpy.linalg": "norm",
    "torch": "exp log relu sigmoid tanh",
}
# Rollflow's other classes start processes or write files.
_ROLLFLOWS_OWN = (
    "rollflow.distributions",
    "rollflow.envs",
    "rollflow.models",
    "rollflow.policies",
    "rollflow.rllib.policy",
)
# Methods that would run a library's code on what a checkpoint says.
_ACTIVE_METHODS = {"__call__", "__del__", "__reduce__", "__reduce_ex__", "__setstate__"}


class Untrusted(CheckpointError):
    """A checkpoint names something that the program does not use."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"it names {self.path!r}, which this program does not use, and opening that could run "
            f"its code. If you know it, pass trust=[{self.path!r}] or the class itself (--trust on "
            "the command line, 'checkpoint_trust' in a config). If you trust the whole file, pass "
            "trust=True (--trust-all)"
        )


class Unloadable(Exception):
    """One part of a checkpoint cannot be loaded, for a reason other than trust."""


def package_of(value: Any) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


def is_users(value: Any) -> bool:
    """Whether a class or a function is the program's own, rather than an installed library's."""
    return is_users_module(str(getattr(value, "__module__", None) or "builtins"))


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if name == "__main__":
        return True
    if package == "rollflow" or package in sys.stdlib_module_names:
        return False
    if package not in sys.modules:  # Ray has sent its code to this process.
        return True
    file = vars(sys.modules.get(name) or sys.modules[package]).get("__file__")
    return file is not None and not _is_installed(file)


@functools.cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


@dataclasses.dataclass(frozen=True)
class Trust:
    """What may be found by name, besides plain data and the program's own code."""

    everything: bool = False
    names: frozenset[str] = frozenset()
    """Modules, or `module:name`s, that the caller has vouched for."""
    named: frozenset[str] = frozenset()
    """Each `module:name` in the caller's config. It may be imported, but loading never calls it."""
    in_use: frozenset[str] = frozenset()
    """The `module:name` of each library class that the program has given to Rollflow."""

    @classmethod
    def of(cls, *settings: Any) -> Trust:
        """From `trust` arguments: each is a boolean, or a list of classes, functions and names."""
        names = set()
        for setting in settings:
            listed = setting if isinstance(setting, list | tuple | set | frozenset) else [setting]
            for entry in () if isinstance(setting, bool | None) else listed:
                if not isinstance(entry, str) and not hasattr(entry, "__qualname__"):
                    raise ConfigError(
                        "'trust' takes True, or a list of classes, functions, modules' names and "
                        f"'module:name's, not {describe(entry)}."
                    )
                names.add(entry if isinstance(entry, str) else path_of(entry))
        return cls(any(setting is True for setting in settings), frozenset(names))

    def using(self, classes: Iterable[type]) -> Trust:
        """Also admits these classes, and the passive ones of the packages that they use."""
        of_libraries = (c for c in classes if package_of(c) not in sys.stdlib_module_names)
        paths = set()
        for kind in (c for c in of_libraries if package_of(c) != "rollflow"):
            packages = _imported_by(kind.__module__) if is_users(kind) else ()
            paths |= {path_of(kind), *(f"{package}:" for package in packages)}
        return dataclasses.replace(self, in_use=self.in_use | paths)

    def with_config(self, config: Any) -> Trust:
        """Also admits what the caller's own config holds, or names as `module:name`."""
        values = list(_values_in(config))
        named = {path_of(v) for v in values if isinstance(v, type | types.FunctionType)}
        named |= {v for v in values if isinstance(v, str) and re.fullmatch(r"[\w.]+:[\w.]+", v)}
        classes = [value if isinstance(value, type) else type(value) for value in values]
        return dataclasses.replace(self, named=self.named | named).using(classes)

    def find(self, path: str) -> Any:
        """The object named `module:name`. Raises `Untrusted`, or `Unloadable` if it is gone."""
        module, _, name = path.partition(":")
        listed = f"{_PLAIN_DATA.get(module, '')} {_PURE_FUNCTIONS.get(module, '')}".split()
        is_vouched_for = self.vouches_for(path) or path in self.named or name in listed
        known = [package for package in _WHOLE_MODULES if _is_within(module, [package])]
        for wanted in [module] if is_vouched_for or _is_within(module, _ROLLFLOWS_OWN) else known:
            with contextlib.suppress(ImportError):
                if not wanted.endswith("__main__"):
                    importlib.import_module(wanted)
        found = _already_loaded(module, name)
        if found is None and (is_vouched_for or self._may_have_had(module)):
            raise Unloadable(f"this program has no {path}")
        if found is None or not (is_vouched_for or self._admits(found)):
            raise Untrusted(path)
        return found

    def vouches_for(self, path: str) -> bool:
        return self.everything or path in self.names or _is_within(path.split(":")[0], self.names)

    def uses_module(self, module: str | None) -> bool:
        """Whether it defines one of the classes in use, such as an installed environment."""
        return any(path.startswith(f"{module}:") and path[-1] != ":" for path in self.in_use)

    def _may_have_had(self, module: str) -> bool:
        return module in sys.modules and is_users_module(module)

    def _admits(self, found: Any) -> bool:
        if is_users(found) or type(found).__name__ == "ufunc":
            return True
        if not isinstance(found, type):
            module = getattr(found, "__module__", None)
            return module in ("math", "torch.nn.functional", "torch._C._nn") or self.uses_module(
                module
            )
        if found.__module__ == "builtins":
            return issubclass(found, Exception)
        if _is_within(found.__module__, (*_WHOLE_MODULES, *_ROLLFLOWS_OWN)):
            return True
        if path_of(found) in self.in_use:
            return True
        if package_of(found) == "rollflow":
            return False
        if any(package_of(b) == "rollflow" or path_of(b) == _ENV for b in found.__mro__):
            return True
        packages = {path.partition(":")[0].partition(".")[0] for path in self.in_use}
        return package_of(found) in packages and _is_passive(found)

    def may_call(self, path: str, found: Any) -> bool:
        """Whether loading may call what `find` gave. Other objects are made without a call."""
        module, _, name = path.partition(":")
        if self.vouches_for(path) or name in _PLAIN_DATA.get(module, "").split():
            return True
        # Such a class has said that this is how it is rebuilt.
        return isinstance(found, type) and (
            found.__reduce__ is not object.__reduce__
            or found.__reduce_ex__ is not object.__reduce_ex__
        )


EVERYTHING = Trust(everything=True)
_WHOLE_MODULES = tuple(module for module, names in _PLAIN_DATA.items() if names == "*")
_ENV = "gymnasium.core:Env"


def path_of(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _imported_by(module: str) -> set[str]:
    """The libraries whose modules or classes are among its globals."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    packages = {package_of(value) for value in values if isinstance(value, type)}
    packages |= {v.__name__.partition(".")[0] for v in values if isinstance(v, types.ModuleType)}
    return packages - {"rollflow", *sys.stdlib_module_names}


def _values_in(config: Any) -> Iterator[Any]:
    if not isinstance(config, dict | list | tuple):
        yield config
    elif len(config) <= 1000:  # A larger one is data.
        for part in config.values() if isinstance(config, dict) else config:
            yield from _values_in(part)


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_passive(kind: type) -> bool:
    own = (base for base in kind.__mro__ if package_of(base) not in sys.stdlib_module_names)
    return issubclass(kind, enum.Enum) or all(_ACTIVE_METHODS.isdisjoint(vars(b)) for b in own)


def _already_loaded(module: str, name: str) -> Any:
    """Looks only in dictionaries, since a lazy attribute could import something."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is not None:
        return found.__func__ if isinstance(found, staticmethod) else found
    # A class that a function defined, or that Ray sent here, is in no module.
    alike, waiting, seen = [], [object], set()
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                if kind.__name__ == name.rpartition(".")[2] and kind.__module__ == module:
                    alike.append(kind)
    return next(
        (k for k in reversed(alike) if k.__qualname__ == name), alike[-1] if alike else None
    )


_IMPORTING_FOR: ContextVar[Trust | None] = ContextVar("rollflow_trust", default=None)


@contextlib.contextmanager
def imports_limited_to(trust: Trust, folder: str) -> Iterator[None]:
    """For code that acts on a checkpoint's config, where any text might be a `module:name`."""
    token = _IMPORTING_FOR.set(trust)
    try:
        yield
    except Untrusted as error:
        raise CheckpointError(f"Cannot use the checkpoint in {folder}: {error}.") from None
    finally:
        _IMPORTING_FOR.reset(token)


def import_limit() -> Trust | None:
    return _IMPORTING_FOR.get()
