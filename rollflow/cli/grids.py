"""Expanding each `grid_search` in an experiment into trials."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from rollflow.core.errors import ConfigError, describe

GRID = "grid_search"
MOST_TRIALS = 10_000
_PLAIN = re.compile(r"[\w+-][\w.+-]{0,39}", re.ASCII)
_LONGEST_NAME = 160

Choices = tuple[tuple[str, Any], ...]
"""The value that a trial takes from each grid, by the grid's dotted key."""


def is_grid(value: Any) -> bool:
    return isinstance(value, dict) and GRID in value


def count_trials(value: Any, key: str = "") -> int:
    """Returns the number of combinations, and raises `ConfigError` for a malformed grid."""
    if isinstance(value, dict | list) and not is_grid(value):
        return math.prod(count_trials(part, place) for _, place, part in _parts(value, key))
    if not is_grid(value):
        return 1
    if len(value) > 1 or not (isinstance(value[GRID], list) and value[GRID]):
        raise ConfigError(
            f"The grid of {key!r} must be `{{{GRID}: [a list of values]}}` and nothing else, "
            f"not {describe(value)}."
        )
    return sum(count_trials(one, key) for one in value[GRID])


def combinations(value: Any, key: str = "") -> Iterator[tuple[Choices, Any]]:
    """Yields `value` with each combination of its grids' values in their places."""
    if is_grid(value):
        for one in value[GRID]:
            for _, chosen in combinations(one, key):
                yield ((key, chosen),), chosen
    elif isinstance(value, dict | list):
        parts = list(_parts(value, key))
        for picked in itertools.product(*(combinations(part, place) for _, place, part in parts)):
            values = {name: one for (name, *_), (_, one) in zip(parts, picked, strict=True)}
            choices = tuple(choice for own, _ in picked for choice in own)
            yield choices, values if isinstance(value, dict) else [*values.values()]
    else:
        yield (), value


def _parts(value: Any, key: str) -> Iterator[tuple[Any, str, Any]]:
    for name, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield name, f"{key}.{name}" if key else str(name), part


def trial_name(choices: Choices) -> str:
    """Returns a folder's name such as `lr=0.001,seed=0`, which depends on these choices alone."""
    ordered = sorted(choices, key=lambda choice: (choice[0] == "seed", choice[0]))
    name = ",".join(f"{_plain(key)}={_plain(value)}" for key, value in ordered)
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"


def _plain(value: Any) -> str:
    if _PLAIN.fullmatch(text := str(value)):
        return text
    words = re.sub(r"[^\w-]+", "_", text, flags=re.ASCII).strip("_")
    return f"{words[:30]}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
