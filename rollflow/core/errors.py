"""The errors that users see, and checks of arguments that raise them."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

_MOST_CHOICES_LISTED = 16
_LONGEST_SHOWN = 200


class ConfigError(ValueError):
    """A setting, environment or file cannot be used. The message says what to change."""


class CheckpointError(ConfigError):
    """A checkpoint cannot be used. The message says why, and nothing has been changed."""


class WorkerFailedError(RuntimeError):
    """A remote worker died or hung, and is not brought back. The message says which and why."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity turned up. The message names where it came from."""


def suggest(name: object, choices: Iterable[object]) -> str:
    """Returns a sentence that points from a mistaken name to the nearest valid one."""
    by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    if not by_lower_case:
        return "There are none to choose from."
    wanted = str(name).lower()[:200]
    if close := difflib.get_close_matches(wanted, by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    if len(by_lower_case) <= _MOST_CHOICES_LISTED:
        return f"Choose from: {', '.join(by_lower_case.values())}."
    [nearest] = difflib.get_close_matches(wanted, by_lower_case, n=1, cutoff=0)
    return f"The nearest is {by_lower_case[nearest]!r}."


def brief(value: Any) -> str:
    """Returns a value's `repr`, cut to a length that suits a message."""
    try:
        return text if len(text := repr(value)) <= _LONGEST_SHOWN else reprlib.repr(value)
    except ValueError:  # Python refuses to print it.
        return "a number with thousands of digits"


def describe(value: Any) -> str:
    """Returns a value's type and a short view of it, for saying what a function was given."""
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Returns `value` as an int. Raises `ConfigError` unless it is whole and at least `least`."""
    try:
        if not isinstance(value, bool) and int(value) == value and value >= least:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name} must be a whole number of at least {least}, not {brief(value)}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raises `ConfigError`, with the nearest choice, unless `value` is one of `choices`."""
    if value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def check_names(name: str, values: Any) -> list[str]:
    """Returns `values` as a list. Raises `ConfigError` for a bare string."""
    if isinstance(values, str):
        raise ConfigError(f"{name} must be a list of names, such as [{values!r}].")
    return list(values)


def check_same_arrays(given: Mapping[str, Any], own: Mapping[str, Any], what: str) -> None:
    """Raises `ValueError` unless `given` has the names and shapes of `own`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"Wanted {what} as a dictionary of arrays, not {describe(given)}.")
    faults = [f"{name} is missing" for name in own if name not in given]
    faults += [f"{name} is unknown" for name in given if name not in own]
    faults += [
        f"{name} has shape {np.shape(given[name])}, not {tuple(array.shape)}"
        for name, array in own.items()
        if name in given and np.shape(given[name]) != tuple(array.shape)
    ]
    if faults:
        more = f", and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise ValueError(f"These {what} do not fit the policy: {', '.join(faults[:4])}{more}.")
