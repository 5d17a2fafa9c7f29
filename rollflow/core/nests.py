"""Nested data goes through dm-tree. These skip it for a bare array, the common case."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tree

Nest = Any

_NESTED = dict, tuple, list


def is_nested(value: Any) -> bool:
    return isinstance(value, _NESTED)


def map_leaves(function: Callable[..., Any], first: Nest, *others: Nest) -> Nest:
    if type(first) is dict and not others:  # A batch's columns.
        return {key: map_leaves(function, value) for key, value in first.items()}
    if isinstance(first, _NESTED):
        return tree.map_structure(function, first, *others, check_types=False)
    return function(first, *others)


def leaves(nest: Nest) -> list[Any]:
    return tree.flatten(nest) if isinstance(nest, _NESTED) else [nest]


def with_leaves(nest: Nest, new_leaves: list[Any]) -> Nest:
    return tree.unflatten_as(nest, new_leaves) if is_nested(nest) else new_leaves[0]


def named_leaves(name: str, nest: Nest) -> list[tuple[str, Any]]:
    """Each leaf with its path from `name`, such as `obs.camera`."""
    return [(".".join([name, *map(str, at)]), leaf) for at, leaf in tree.flatten_with_path(nest)]


Arrays = dict[str, np.ndarray]
