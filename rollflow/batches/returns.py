"""Returns and advantages, over flat rows that are cut into segments."""

import numpy as np

from rollflow.batches.columns import check_one_per_row
from rollflow.batches.sample_batch import SampleBatch


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solves `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, with 0 after the last row.

    Each pass doubles how far a row sees, so a segment of n rows takes log2(n) array operations.
    """
    check_one_per_row(terms=terms, discounts=discounts)
    sums = np.array(terms, np.float64)
    weights = np.array(discounts, np.float64)
    reach = 1
    while reach < len(sums) and weights[:-reach].any():
        sums[:-reach] += weights[:-reach] * sums[reach:]
        weights[:-reach] *= weights[reach:]
        reach *= 2
    return sums


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminateds: np.ndarray,
    segment_ends: np.ndarray,
    gamma: float,
    lambda_: float,
) -> np.ndarray:
    """GAE (Schulman et al. 2016). Only termination drops the bootstrap; a time limit does not."""
    check_one_per_row(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminateds=terminateds,
        segment_ends=segment_ends,
    )
    bootstrap = np.where(terminateds, 0.0, np.asarray(next_values, np.float64))
    td_errors = rewards + gamma * bootstrap - values
    carried = np.where(np.logical_or(segment_ends, terminateds), 0.0, gamma * lambda_)
    return discounted_sums(td_errors, carried).astype(np.float32)


def vtrace(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminateds: np.ndarray,
    segment_ends: np.ndarray,
    log_ratios: np.ndarray,
    gamma: float,
    lambda_: float = 1.0,
    rho_limit: float = 1.0,
    trace_limit: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace (Espeholt et al. 2018): the value targets v, and r + gamma·v(next) - V for each row.

    `log_ratios` is log π/μ. The second result is the advantage before it is weighted by its own
    row's ratio, which each loss does in its own way.
    """
    check_one_per_row(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminateds=terminateds,
        segment_ends=segment_ends,
        log_ratios=log_ratios,
    )
    rho, trace = (np.exp(np.minimum(log_ratios, np.log(x))) for x in (rho_limit, trace_limit))
    td_errors = rewards + gamma * np.where(terminateds, 0.0, next_values.astype(float)) - values
    carried = np.where(np.logical_or(segment_ends, terminateds), 0.0, gamma * lambda_)
    corrections = discounted_sums(rho * td_errors, carried * trace)
    advantages = td_errors + carried * np.roll(corrections, -1)
    return (values + corrections).astype(np.float32), advantages.astype(np.float32)


def compute_advantages(
    batch: SampleBatch,
    gamma: float,
    lambda_: float,
    rewards: str = SampleBatch.REWARDS,
    values: str = SampleBatch.VF_PREDS,
) -> tuple[np.ndarray, np.ndarray]:
    """The advantages and value targets of a batch, from the named columns.

    A segment that ends without terminating takes its bootstrap from the column `next_<values>`.
    """
    ends = batch.segment_ends()
    terminateds = _terminateds(batch)
    next_values = np.roll(batch[values], -1)
    if (cut_short := ends & ~terminateds).any():
        if f"next_{values}" not in batch:
            raise ValueError(
                f"Row {np.argmax(cut_short)} ends a segment without terminating, so its return "
                f"needs the value of its next observation. Add a column 'next_{values}'."
            )
        next_values = np.where(cut_short, batch[f"next_{values}"], next_values)
    advantages = generalized_advantages(
        batch[rewards], batch[values], next_values, terminateds, ends, gamma, lambda_
    )
    return advantages, (advantages + batch[values]).astype(np.float32)


def _terminateds(batch: SampleBatch) -> np.ndarray:
    if SampleBatch.TERMINATEDS in batch:
        return batch[SampleBatch.TERMINATEDS].astype(bool)
    dones = batch.get(SampleBatch.DONES, np.zeros(batch.count, bool))
    return np.logical_and(dones, np.logical_not(batch.get(SampleBatch.TRUNCATEDS, False)))
