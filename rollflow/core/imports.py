"""Importing by name, and putting heavy imports off until they are needed."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.trust import Unloadable, import_limit


def lazy_exports(package: str, exports: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """Returns a module `__getattr__` that imports each name from its submodule on first use."""
    homes = {name: module for module, names in exports.items() for name in names}

    def __getattr__(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return __getattr__


def import_object(path: str) -> Any:
    """Returns the object named `module:name`. Raises `ConfigError` if there is none."""
    module_name, _, qualified_name = path.partition(":")
    if (trust := import_limit()) is not None and not trust.is_given(path):
        try:
            return trust.find(path)
        except Unloadable as reason:
            raise ConfigError(f"Cannot import {path!r}: {reason}.") from None
    try:
        module = importlib.import_module(module_name)
    except (ImportError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot import {path!r}: {error}.") from error
    try:
        return functools.reduce(getattr, qualified_name.split("."), module)
    except AttributeError:
        public = [name for name in dir(module) if not name.startswith("_")]
        raise ConfigError(
            f"Module {module_name!r} has no {qualified_name!r}. {suggest(qualified_name, public)}"
        ) from None


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Imports an optional dependency. Raises a `ConfigError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{needed_for} needs {module}, which cannot be imported ({error}). "
            f"Install Rollflow's {extra!r} extra: pip install '.[{extra}]'"
        ) from error


def calling_module() -> str:
    """Returns the module of the nearest caller outside Rollflow, which owns a class made for it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rollflow."):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "__main__")
