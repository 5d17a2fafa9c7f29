"""Nested dictionaries, tuples and lists of arrays. For speed, a bare array skips dm-tree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tree

Nest = Any
Arrays = dict[str, np.ndarray]

_NESTED = dict, tuple, list


def is_nested(value: Any) -> bool:
    """Whether it is a dictionary, a tuple or a list."""
    return isinstance(value, _NESTED)


def map_leaves(function: Callable[..., Any], first: Nest, *others: Nest) -> Nest:
    """Returns a nest of `function` applied to the corresponding leaves of these nests."""
    if type(first) is dict and not others:  # A batch's columns.
        return {
            key: function(value) if type(value) is np.ndarray else map_leaves(function, value)
            for key, value in first.items()
        }
    if isinstance(first, _NESTED):
        return tree.map_structure(function, first, *others, check_types=False)
    return function(first, *others)


def leaves(nest: Nest) -> list[Any]:
    """Returns a nest's leaves, with those of a dictionary in the order of its sorted keys."""
    return tree.flatten(nest) if isinstance(nest, _NESTED) else [nest]


def with_leaves(nest: Nest, new_leaves: list[Any]) -> Nest:
    """Returns a nest of the same structure, with these leaves."""
    return tree.unflatten_as(nest, new_leaves) if is_nested(nest) else new_leaves[0]


def named_leaves(name: str, nest: Nest) -> list[tuple[str, Any]]:
    """Returns each leaf with its path from `name`, such as `obs.camera`."""
    return [(".".join([name, *map(str, at)]), leaf) for at, leaf in tree.flatten_with_path(nest)]
