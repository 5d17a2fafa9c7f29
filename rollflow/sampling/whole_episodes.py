"""`batch_mode="complete_episodes"`."""

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.notices import warn_once
from rollflow.policies import Policy
from rollflow.sampling.sampler import Sampler

LONG_EPISODE = 10_000


class WholeEpisodes:
    """Samples until enough rows belong to finished episodes, and keeps the rest for next time."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.unfinished: list[SampleBatch] = []

    def sample(self, policy: Policy) -> SampleBatch:
        envs = self._sampler.envs.num_envs
        parts, self.unfinished = self.unfinished, []
        open_rows, finished_rows = np.zeros(envs, np.int64), 0
        for part in parts:
            open_rows += np.bincount(part[SampleBatch.ENV_ID], minlength=envs)
        while finished_rows < envs * self._sampler.length:
            parts.append(part := self._sampler.sample(policy))
            env_ids, closed = part[SampleBatch.ENV_ID], _in_finished_episode(part)
            closing = np.unique(env_ids[closed])
            finished_rows += closed.sum() + open_rows[closing].sum()
            open_rows[closing] = 0
            open_rows += np.bincount(env_ids[~closed], minlength=envs)
            _check_episodes_end(open_rows, part)
        pool = SampleBatch.concat_samples(parts)
        order = np.argsort(pool[SampleBatch.ENV_ID], kind="stable")
        closed = _in_finished_episode(pool)[order]
        self.unfinished = [pool.take(order[~closed])]
        batch = pool.take(order[closed])
        ends = batch[SampleBatch.DONES]
        final_obs = batch.next_obs_at(np.flatnonzero(ends))
        return SampleBatch({**batch, SampleBatch.SEGMENT_END: ends.copy()}, final_obs=final_obs)


def _check_episodes_end(open_rows: np.ndarray, part: SampleBatch) -> None:
    if open_rows.max() >= LONG_EPISODE:
        check_room_for_unfinished(int(open_rows.sum()) * part.size_bytes() // max(part.count, 1))


def check_room_for_unfinished(size_bytes: int) -> None:
    advice = "Give the environment a time limit, or use batch_mode='truncate_episodes'."
    warn_once(f"An episode has not ended in {LONG_EPISODE:,} steps, and its rows pile up. {advice}")
    check_fits_in_memory(3 * size_bytes, "Holding unfinished episodes", lambda _: advice)


def _in_finished_episode(batch: SampleBatch) -> np.ndarray:
    episodes = batch[SampleBatch.EPS_ID]
    return np.isin(episodes, episodes[batch[SampleBatch.DONES]])
