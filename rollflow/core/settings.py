"""Typed settings. Each layer declares a `Section`; a config is a plain dictionary of them all."""

import contextlib
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails

from rollflow.core.errors import ConfigError, brief, suggest

Config = Mapping[str, Any]


def _as_number(value: Any) -> Any:
    """Reads NumPy's numbers and text such as `1e6`. Refuses what a float32 cannot hold."""
    if isinstance(value, bool | np.bool_):
        raise ValueError("should be a number")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value) if value.isdecimal() and len(value) < 40 else float(value)
    if isinstance(value, int | float) and 2**128 <= abs(value) < math.inf:
        raise ValueError("should be between -3.4e38 and 3.4e38")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _not_tiny(value: float) -> float:
    if value < 1e-38:  # As a float32 it would be 0, or nearly.
        raise ValueError("should be at least 1e-38")
    return value


_NUMBER = BeforeValidator(_as_number)
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), AfterValidator(_not_tiny), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Seed = Annotated[int, Field(ge=0), _NUMBER]
Count = Annotated[int, Field(ge=1, lt=2**63), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), _NUMBER]
Size = Annotated[int, Field(ge=1, le=2**20), _NUMBER]
"""A count of things that each take memory or time, such as units, environments or epochs."""
SmallCount = Annotated[int, Field(ge=1, le=1024), _NUMBER]
"""A count of threads, processes, layers or models."""
WorkerCount = Annotated[int, Field(ge=0, le=2**16), _NUMBER]
Timeout = Annotated[float, Field(gt=0, le=1e9), _NUMBER]
Resources = Annotated[float, Field(ge=0, le=1024), _NUMBER]
"""The CPUs or GPUs of one process."""
Auto = Literal["auto"]


class Section(pydantic.BaseModel):
    """A group of config keys, with their types, ranges, defaults and descriptions."""

    model_config = pydantic.ConfigDict(
        allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @classmethod
    def fields_by_key(cls) -> dict[str, pydantic.fields.FieldInfo]:
        """Returns each field under its config key, which is its alias if it has one."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def read(cls, config: Config, prefix: str = "") -> dict[str, Any]:
        """Returns this section's keys from `config`, checked and with defaults filled in.

        Raises `ConfigError`, which names a bad key with `prefix` before it.
        """
        try:
            section = cls.model_validate(dict(config))
        except pydantic.ValidationError as error:
            raise ConfigError(cls._explain(error.errors(), config, prefix)) from None
        return {f.alias or name: getattr(section, name) for name, f in cls.model_fields.items()}

    @classmethod
    def _explain(cls, errors: list[ErrorDetails], config: Config, prefix: str) -> str:
        if not errors[0]["loc"]:
            return errors[0]["msg"].removeprefix("Value error, ")
        key = str(errors[0]["loc"][0])
        # A union reports one error per alternative.
        reasons = dict.fromkeys(_reason(error) for error in errors if error["loc"][:1] == (key,))
        value, reason = config.get(key), ", or ".join(reasons)
        message = f"Config key {prefix + key!r} cannot be {brief(value)}: it {reason}."
        annotation = cls.fields_by_key()[key].annotation
        if isinstance(value, str) and typing.get_origin(annotation) is Literal:
            hint = suggest(value, typing.get_args(annotation))
            message += f" {hint}" if hint.startswith("Did") else ""
        return message


Sections = tuple[type[Section], ...]


def _reason(error: ErrorDetails) -> str:
    text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return text.split(", unable to")[0]


def refuse_unknown_keys(config: Config, known: Iterable[str], prefix: str = "") -> None:
    """Raises `ConfigError`, with the nearest known key, if `config` has any other."""
    known = list(known)
    for key in config:
        if key not in known:
            raise ConfigError(f"Unknown config key {prefix + str(key)!r}. {suggest(key, known)}")


def merged(base: Config, changes: Config) -> dict[str, Any]:
    """Returns a copy of `base` with `changes` laid over it, merging dictionaries at any depth."""
    result = {key: _own_copy(value) for key, value in base.items()}
    for key, value in changes.items():
        both_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        # The keys of one type of schedule or curiosity mean nothing to another.
        if both_nested and value.get("type") != result[key].get("type") and value.get("type"):
            both_nested = result[key].get("type") is None
        result[key] = merged(result[key], value) if both_nested else _own_copy(value)
    return result


def is_same(first: Any, second: Any) -> bool:
    """Compares two config values, which may be nested or hold arrays."""
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return not changed_keys(first, second)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    equal = first == second  # For a tensor or a table this is no bool.
    return isinstance(equal, bool | np.bool_) and bool(equal)


def changed_keys(old: Config, new: Config) -> list[str]:
    """Returns the top-level keys that were added, removed or changed."""
    return [k for k in {**old, **new} if not (k in old and k in new and is_same(old[k], new[k]))]


def _own_copy(value: Any) -> Any:
    if type(value) is dict:
        return merged(value, {})
    return [_own_copy(item) for item in value] if type(value) is list else value


__all__ = [
    "Config",
    "Count",
    "CountOrZero",
    "Fraction",
    "NonNegative",
    "Positive",
    "Section",
    "Size",
]
