"""RLlib's columns as ours, and back. Nothing here imports RLlib."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.nests import is_nested, map_leaves

# A change in any of these between two rows means that the second does not follow the first.
_IDS = (SampleBatch.AGENT_INDEX, "unroll_id")
_OURS_ALONE = (SampleBatch.SEGMENT_END, SampleBatch.DONES, SampleBatch.STATE_IN)


def is_rllibs(batch: Any, kind: str) -> bool:
    """Whether it is RLlib's `SampleBatch` or `MultiAgentBatch`, as `kind` says."""
    module = sys.modules.get("ray.rllib.policy.sample_batch")
    return module is not None and isinstance(batch, getattr(module, kind))


def rows_from_rllib(theirs: Any) -> SampleBatch:
    """Shares the arrays, and leaves RLlib's batch as it is."""
    if theirs.zero_padded:
        raise ValueError("This batch of RLlib's has been padded. Pass it on before that.")
    columns = {n: map_leaves(lambda x: x, c) if is_nested(c) else c for n, c in dict.items(theirs)}
    columns = dict(dict.items(type(theirs)(columns).decompress_if_needed()))
    if SampleBatch.INFOS in columns:
        columns[SampleBatch.INFOS] = np.fromiter(columns[SampleBatch.INFOS], object)
    if SampleBatch.SEQ_LENS in columns and "state_in_0" in columns:
        columns[SampleBatch.STATE_IN] = _take_states(columns)
    batch = SampleBatch(columns)
    if ids := [batch[name] for name in _IDS if name in batch]:
        ends = batch.segment_ends()
        ends[:-1] |= np.any([column[1:] != column[:-1] for column in ids], 0)
        batch[SampleBatch.SEGMENT_END] = ends
    return batch


def _take_states(columns: dict[str, Any]) -> np.ndarray:
    """Theirs have an entry for each sequence. Ours is on the row where it begins."""
    lengths = np.asarray(columns.pop(SampleBatch.SEQ_LENS))
    names = itertools.takewhile(columns.__contains__, (f"state_in_{i}" for i in itertools.count()))
    parts = [columns.pop(name) for name in names]
    states = np.empty(lengths.sum(), object)
    for start, state in zip(lengths.cumsum() - lengths, zip(*parts, strict=True), strict=True):
        states[start] = state
    return states


def columns_for_rllib(batch: SampleBatch) -> Mapping[str, Any]:
    batch = batch.copy(shallow=True).decompress_if_needed()
    on_demand = [name for name in (SampleBatch.NEXT_OBS, SampleBatch.SEQ_LENS) if name in batch]
    columns = {name: batch[name] for name in [*batch, *on_demand] if name not in _OURS_ALONE}
    if SampleBatch.STATE_IN in batch and batch.count:
        if batch[SampleBatch.STATE_IN][0] is None:
            raise ValueError("This batch begins within a sequence, so RLlib would lack its state.")
        states = [state for state in batch[SampleBatch.STATE_IN] if state is not None]
        for index, parts in enumerate(zip(*states, strict=True)):
            columns[f"state_in_{index}"] = np.stack(parts)
    return columns
