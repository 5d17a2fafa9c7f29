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

# Names that loading may call, by module. Calling one of them only builds a value.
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
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
    "pandas": "Categorical CategoricalDtype CategoricalIndex DataFrame DatetimeIndex "
    "DatetimeTZDtype Index MultiIndex RangeIndex Series StringDtype Timedelta TimedeltaIndex "
    "Timestamp",
    "pandas.arrays": "ArrowStringArray DatetimeArray StringArray TimedeltaArray",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.frame": "DataFrame",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.series": "Series",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias",
    "tensorflow.python.framework.ops": "convert_to_tensor",
    "torch": "Size bfloat16 bool device float16 float32 float64 int8 int16 int32 int64 uint8",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2",
    "rollflow.workers": "AgainstOpponents PolicySpec",
    "rollflow.rllib.spaces": "_rebuilt",
}
# Functions that an object may hold. They only compute, and loading never calls them.
_PURE_FUNCTIONS = {
    "builtins": "abs all any len max min pow round sorted sum",
    "numpy": "argmax argmin clip max mean median min ones std sum var zeros",
    "numpy.linalg": "norm",
    "torch": "exp log relu sigmoid tanh",
}
# Any class in these packages may be named.
_DATA_PACKAGES = (
    "gym.utils.seeding",
    "gymnasium.spaces",
    "numpy.random",
    "pandas._libs.tslibs",
    "pandas.core.indexes",
    "pandas.core.internals.managers",
    "scipy.sparse",
    "torch.distributions",
    "torch.nn.modules",
    "torch.optim",
)
# The same goes for these. Rollflow's other classes start processes or write files.
_OWN_PACKAGES = (
    "rollflow.batches",
    "rollflow.distributions",
    "rollflow.envs",
    "rollflow.models",
    "rollflow.policies",
    "rollflow.rllib.adapters.policy",
    "rollflow.rllib.networks",
    "rollflow.rllib.policies",
    "rollflow.rllib.sample_batch",
)
_TD3_POLICY = "rollflow.algorithms.td3:TD3Policy"  # It is beside its trainer.
# Any function in these modules may be named.
_MATH_MODULES = ("math", "torch.nn.functional", "torch._C._nn")
_PUBLIC_PACKAGES = ("rollflow.batches", "rollflow.envs", "rollflow.policies", "rollflow.workers")
# Methods that would run a library's code on what a checkpoint says.
_ACTIVE_METHODS = {"__call__", "__del__", "__reduce__", "__reduce_ex__", "__setstate__"}
_NOT_LIBRARIES = {"rollflow", *sys.stdlib_module_names}
_ENV = "gymnasium.core:Env"


class Untrusted(CheckpointError):
    """A checkpoint names something that the program does not use. Its argument is that name."""

    def __str__(self) -> str:
        [path] = self.args
        return (
            f"it names {path!r}, which this program does not use, and opening that could run "
            f"its code. If you know it, pass trust=[{path!r}] or the class itself (--trust on "
            "the command line, 'checkpoint_trust' in a config). If you trust the whole file, pass "
            "trust=True (--trust-all)"
        )


class Unloadable(Exception):
    """One part of a checkpoint cannot be loaded, for a reason other than trust."""


def path_of(value: Any) -> str:
    """Returns the `module:name` of a class or a function.

    A public one of Rollflow's is named by the package that exports it, so its file may move.
    """
    name = value.__qualname__
    for package in _PUBLIC_PACKAGES if package_of(value) == "rollflow" else ():
        if getattr(sys.modules.get(package), name, None) is value:
            return f"{package}:{name}"
    return f"{value.__module__}:{name}"


def package_of(value: Any) -> str:
    """Returns the top-level package of a class or a function."""
    return _module_of(value).partition(".")[0]


def _module_of(value: Any) -> str:
    return str(getattr(value, "__module__", None) or "builtins")


def is_users(value: Any) -> bool:
    """Whether a class or a function is the program's own, rather than an installed library's."""
    return is_users_module(_module_of(value))


def is_users_module(name: str) -> bool:
    """Whether a module is the program's own, rather than an installed library's."""
    package = name.partition(".")[0]
    if package == "rollflow" or package in sys.stdlib_module_names:
        return False
    if name == "__main__" or package not in sys.modules:  # Ray sends code without its module.
        return True
    file = vars(sys.modules.get(name) or sys.modules[package]).get("__file__")
    return file is not None and not _is_installed(file)


@functools.cache
def _is_installed(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return in_packages or Path(file).is_relative_to(sysconfig.get_path("stdlib"))


@dataclasses.dataclass(frozen=True)
class Trust:
    """What a checkpoint may name, besides plain data and the program's own code."""

    everything: bool = False
    given: frozenset[str] = frozenset()
    """The modules and `module:name`s that the caller trusts. Loading may import and call them."""
    in_config: frozenset[str] = frozenset()
    """Each `module:name` in the caller's config. It may be imported, but loading never calls it."""
    in_use: frozenset[str] = frozenset()
    """The `module:name` of each library class that the program has given to Rollflow, and
    `package:` for each library that the modules of its own classes import."""

    @classmethod
    def of(cls, *settings: Any) -> Trust:
        """Reads `trust` arguments: each is a boolean, or a list of classes, functions and names."""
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
        """Returns a copy that also admits these classes, and their libraries' passive classes."""
        paths = set(self.in_use)
        for kind in filter(lambda kind: package_of(kind) not in _NOT_LIBRARIES, classes):
            packages = _imported_by(kind.__module__) if is_users(kind) else ()
            paths |= {path_of(kind), *(f"{package}:" for package in packages)}
        return dataclasses.replace(self, in_use=frozenset(paths))

    def with_config(self, config: Any) -> Trust:
        """Returns a copy that also admits what a config holds, or names as `module:name`."""
        values = list(_values_in(config))
        named = {path_of(v) for v in values if isinstance(v, type | types.FunctionType)}
        named |= {v for v in values if isinstance(v, str) and re.fullmatch(r"[\w.]+:[\w.]+", v)}
        classes = [value if isinstance(value, type) else type(value) for value in values]
        return dataclasses.replace(self, in_config=self.in_config | named).using(classes)

    def find(self, path: str) -> Any:
        """Returns the object named `module:name`. Raises `Untrusted`, or `Unloadable` if gone."""
        module, _, name = path.partition(":")
        listed = f"{_PLAIN_DATA.get(module, '')} {_PURE_FUNCTIONS.get(module, '')}".split()
        is_allowed = self.is_given(path) or path in (*self.in_config, _TD3_POLICY) or name in listed
        # Of a library, only the package itself is imported, never a module that the path chooses.
        packages = [package for package in _DATA_PACKAGES if _is_within(module, [package])]
        for wanted in [module] if is_allowed or _is_within(module, _OWN_PACKAGES) else packages:
            with contextlib.suppress(ImportError):
                if not wanted.endswith("__main__"):
                    importlib.import_module(wanted)
        found = _already_loaded(module, name)
        if found is None and (is_allowed or (module in sys.modules and is_users_module(module))):
            raise Unloadable(f"this program has no {path}")
        if found is None or not (is_allowed or self._admits(found)):
            raise Untrusted(path)
        return found

    def is_given(self, path: str) -> bool:
        """Whether the caller has said that it trusts this `module:name`, or its module."""
        return self.everything or path in self.given or _is_within(path.split(":")[0], self.given)

    def uses_module(self, module: str | None) -> bool:
        """Whether a module defines one of the classes in use, such as an installed environment."""
        return any(path.startswith(f"{module}:") and path[-1] != ":" for path in self.in_use)

    def _admits(self, found: Any) -> bool:
        module = _module_of(found)
        if is_users(found) or type(found).__name__ == "ufunc":
            return True
        if not isinstance(found, type):
            return module in _MATH_MODULES or self.uses_module(module)
        if module == "builtins":
            return issubclass(found, Exception)
        if package_of(found) == "rollflow":
            return _is_within(path_of(found).split(":")[0], _OWN_PACKAGES)
        if _is_within(module, _DATA_PACKAGES) or path_of(found) in self.in_use:
            return True
        if any(package_of(b) == "rollflow" or path_of(b) == _ENV for b in found.__mro__):
            return True
        packages = {re.split("[.:]", path)[0] for path in self.in_use}
        return package_of(found) in packages and _is_passive(found)

    def may_call(self, path: str, found: Any) -> bool:
        """Whether loading may call what `find` gave. Other objects are made without a call."""
        module, _, name = path.partition(":")
        if self.is_given(path) or name in _PLAIN_DATA.get(module, "").split():
            return True
        return isinstance(found, type) and defines_reduce(found)


EVERYTHING = Trust(everything=True)


def defines_reduce(kind: type) -> bool:
    """Whether a class says for itself how it is pickled and rebuilt."""
    return (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)


def _imported_by(module: str) -> set[str]:
    """Returns the libraries whose modules or classes are among a module's globals."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    packages = {package_of(value) for value in values if isinstance(value, type)}
    packages |= {v.__name__.partition(".")[0] for v in values if isinstance(v, types.ModuleType)}
    return packages - _NOT_LIBRARIES


def _values_in(config: Any) -> Iterator[Any]:
    if not isinstance(config, dict | list | tuple):
        yield config
    elif len(config) <= 1000:  # A larger one is data.
        for part in config.values() if isinstance(config, dict) else config:
            yield from _values_in(part)


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_passive(kind: type) -> bool:
    """Whether making an instance, and giving it attributes, runs none of its library's code."""
    own = (base for base in kind.__mro__ if package_of(base) not in sys.stdlib_module_names)
    return issubclass(kind, enum.Enum) or all(_ACTIVE_METHODS.isdisjoint(vars(b)) for b in own)


def _already_loaded(module: str, name: str) -> Any:
    """Returns the named object if this process has it, and otherwise None. Imports nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):  # Not `getattr`, since a lazy attribute could import something.
        found = getattr(found, "__dict__", {}).get(part)
    if found is not None:
        return found.__func__ if isinstance(found, staticmethod) else found
    # A class that a function defined, or that Ray sent here, is in no module.
    classes = [kind for kind in _all_classes() if kind.__name__ == name.rpartition(".")[2]]
    alike = [kind for kind in classes if kind.__module__ == module]
    best = [kind for kind in alike if kind.__qualname__ == name] or alike
    return best[-1] if best else None


def _all_classes() -> Iterable[type]:
    """Returns every class of this process. Of two with the same base, the newer comes later."""
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        new = {id(kind): kind for kind in subclasses if id(kind) not in found}
        found |= new
        waiting += new.values()
    return found.values()


_IMPORT_LIMIT: ContextVar[Trust | None] = ContextVar("rollflow_trust", default=None)
import_limit = _IMPORT_LIMIT.get
"""Returns the trust of the enclosing `imports_limited_to`, or None."""


@contextlib.contextmanager
def imports_limited_to(trust: Trust, folder: str) -> Iterator[None]:
    """Makes `import_object` obey `trust`, for code that acts on the config saved in `folder`."""
    token = _IMPORT_LIMIT.set(trust)
    try:
        yield
    except Untrusted as error:
        raise CheckpointError(f"Cannot use the checkpoint in {folder}: {error}.") from None
    finally:
        _IMPORT_LIMIT.reset(token)
