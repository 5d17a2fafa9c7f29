"""The extra columns that a policy gives with its actions, one call at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.nests import Nest, leaves, map_leaves

Extras = dict[str, Nest]


def copied_extras(extras: Mapping[str, Nest], rows: int) -> Extras:
    """Returns a copy of one call's extras, since a policy may reuse what it returns."""
    copies = {}
    for name, value in extras.items():
        is_nest = isinstance(value, dict | tuple)
        copies[name] = column = map_leaves(np.array, value) if is_nest else np.array(value)
        for leaf in leaves(column) if is_nest else (column,):
            if leaf.shape[:1] != (rows,):
                raise ValueError(
                    f"compute_actions gave the extra {name!r} with shape {leaf.shape}, "
                    f"but it needs a row for each of {rows} observations."
                )
    return copies


def joined_extras(calls: Sequence[Extras], join: Callable[[Any], np.ndarray]) -> Extras:
    """Joins the calls' extras into columns, each in a dtype that holds all its values."""
    names = calls[0].keys()
    for call in calls:
        if call.keys() != names:
            raise ValueError(
                f"compute_actions gave the extras {sorted(call.keys() ^ names)} in only some of "
                "its calls. A column needs a value in every row, so give them in all."
            )
    columns = {}
    for name in names:
        try:
            columns[name] = map_leaves(functools.partial(_joined, join), *(c[name] for c in calls))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The extra {name!r} of compute_actions changed between calls: {error}"
            ) from None
    return columns


def _joined(join: Callable[[Any], np.ndarray], *parts: np.ndarray) -> np.ndarray:
    column = join(parts)
    if column.dtype.kind in "SU" and any(part.dtype.kind not in "SU" for part in parts):
        raise TypeError("it holds both numbers and text.")
    return column
