"""Converting between RLlib's columns and ours. Nothing here imports RLlib."""

import itertools
import sys
from typing import Any

import numpy as np

from rollflow.core.nests import is_nested, map_leaves

TRAJECTORY_IDS = ("agent_index", "unroll_id")
"""Where one of these changes between two rows, the second does not follow the first."""

_NOT_IN_RLLIB = ("segment_end", "dones", "state_in")


def is_rllibs(batch: Any, *kinds: str) -> bool:
    """Returns whether `batch` is of one of RLlib's batch classes, whose names are `kinds`."""
    module = sys.modules.get("ray.rllib.policy.sample_batch")
    return module is not None and isinstance(batch, tuple(getattr(module, k) for k in kinds))


def columns_from_rllib(theirs: Any) -> dict[str, Any]:
    """Returns the columns of RLlib's `SampleBatch` in our layout. The arrays are shared."""
    if theirs.zero_padded:
        raise ValueError("This batch of RLlib's has been padded. Pass it on before that.")
    columns = {n: map_leaves(lambda x: x, c) if is_nested(c) else c for n, c in dict.items(theirs)}
    columns = dict(dict.items(type(theirs)(columns).decompress_if_needed()))
    if "infos" in columns:
        columns["infos"] = np.fromiter(columns["infos"], object)
    if "seq_lens" in columns and "state_in_0" in columns:
        columns["state_in"] = _pop_states(columns)
    return columns


def _pop_states(columns: dict[str, Any]) -> np.ndarray:
    """Moves RLlib's states, one per sequence, to the rows on which the sequences begin."""
    lengths = np.asarray(columns.pop("seq_lens"))
    names = itertools.takewhile(columns.__contains__, (f"state_in_{i}" for i in itertools.count()))
    parts = [columns.pop(name) for name in names]
    states = np.empty(lengths.sum(), object)
    for start, state in zip(lengths.cumsum() - lengths, zip(*parts, strict=True), strict=True):
        states[start] = state
    return states


def columns_for_rllib(batch: Any) -> dict[str, Any]:
    """Returns the columns of our `SampleBatch` in RLlib's layout."""
    batch = batch.copy(shallow=True).decompress_if_needed()
    derived = [name for name in ("new_obs", "seq_lens") if name in batch]
    columns = {name: batch[name] for name in [*batch, *derived] if name not in _NOT_IN_RLLIB}
    if "state_in" in batch and batch.count:
        if batch["state_in"][0] is None:
            raise ValueError("This batch begins within a sequence, so RLlib would lack its state.")
        states = [state for state in batch["state_in"] if state is not None]
        for index, parts in enumerate(zip(*states, strict=True)):
            columns[f"state_in_{index}"] = np.stack(parts)
    return columns
