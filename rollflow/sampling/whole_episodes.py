"""Holding rows back until their episodes end, for `batch_mode="complete_episodes"`."""

from collections.abc import Sequence

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.notices import warn_once

LONG_EPISODE = 10_000


def split_finished(
    fragments: Sequence[SampleBatch], open_ids: np.ndarray
) -> tuple[SampleBatch, SampleBatch]:
    """Returns the rows of finished episodes, with one segment each, and the other rows."""
    pool = SampleBatch.concat_samples(fragments)
    order = np.argsort(pool[SampleBatch.ENV_ID], kind="stable")
    is_open = np.isin(pool[SampleBatch.EPS_ID], open_ids)[order]
    finished = pool.take(order[~is_open])
    ends = finished[SampleBatch.DONES]
    final_obs = finished.next_obs_at(np.flatnonzero(ends))
    finished = SampleBatch({**finished, SampleBatch.SEGMENT_END: ends.copy()}, final_obs=final_obs)
    return finished, pool.take(order[is_open])


def check_unfinished_fit(size_bytes: int) -> None:
    """Warns that an episode is very long, and raises if its rows would not fit in memory."""
    advice = "Give the environment a time limit, or use batch_mode='truncate_episodes'."
    warn_once(f"An episode has not ended in {LONG_EPISODE:,} steps, and its rows pile up. {advice}")
    check_fits_in_memory(3 * size_bytes, "Holding unfinished episodes", lambda _: advice)
