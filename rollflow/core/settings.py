"""Typed settings. Each layer declares a `Section`; a config is a plain dictionary of them all."""

import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field
from pydantic_core import ErrorDetails

from rollflow.core.errors import ConfigError, suggest

Config = Mapping[str, Any]


def _as_number(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError("should be a number")
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            pass
    return value


_NUMBER = BeforeValidator(_as_number)
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Count = Annotated[int, Field(ge=1), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0), _NUMBER]
Auto = Literal["auto"]


class Section(pydantic.BaseModel):
    """A group of config keys, with their types, ranges, defaults and descriptions."""

    model_config = pydantic.ConfigDict(
        allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @classmethod
    def fields_by_key(cls) -> dict[str, pydantic.fields.FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def read(cls, config: Config, prefix: str = "") -> dict[str, Any]:
        """This section's keys from `config`: checked, and with defaults for those missing."""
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
        value = config.get(key)
        message = f"Config key {prefix + key!r} cannot be {value!r}: it {', or '.join(reasons)}."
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
    known = list(known)
    for key in config:
        if key not in known:
            raise ConfigError(f"Unknown config key {prefix + str(key)!r}. {suggest(key, known)}")


def merged(base: Config, changes: Config) -> dict[str, Any]:
    """`base` with `changes` laid over it, merging dictionaries at every depth. Both stay intact."""
    result = {key: _own_copy(value) for key, value in base.items()}
    for key, value in changes.items():
        both_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        # The keys of one type of schedule or curiosity mean nothing to another.
        if both_nested and value.get("type") != result[key].get("type") and value.get("type"):
            both_nested = result[key].get("type") is None
        result[key] = merged(result[key], value) if both_nested else _own_copy(value)
    return result


def _own_copy(value: Any) -> Any:
    if type(value) is dict:
        return merged(value, {})
    return [_own_copy(item) for item in value] if type(value) is list else value
