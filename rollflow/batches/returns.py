"""Returns and advantages, over flat rows that are cut into segments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollflow.batches.columns import check_one_per_row
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.errors import check_count

N_STEPS = "n_steps"


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solves `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, with 0 after the last row.

    Both arrays have the shape [rows]. Each pass doubles the horizon, so a segment of n rows takes
    log2(n) array operations.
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
    """Returns each row's advantage by GAE (Schulman et al. 2016). All arrays are [rows].

    Only termination drops the bootstrap from `next_values`; a time limit does not.
    """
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
    """Returns V-trace's value targets v, and r + gamma·v(next) - V (Espeholt et al. 2018).

    All arrays are [rows], and `log_ratios` is log π/μ. The second result is the advantage before it
    is weighted by its own row's ratio, which each loss does in its own way.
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


def n_step_columns(
    columns: Mapping[str, Any],
    rows: np.ndarray,
    following: Callable[[np.ndarray], np.ndarray],
    n: int,
    gamma: float,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the last row that each of `rows` reaches in `n` steps, and the changed columns.

    `following` gives each row's next, or -1 where its episode or the known steps end.
    """
    rewards = columns[SampleBatch.REWARDS]
    sums, steps = rewards[rows].astype(np.float64), np.ones(len(rows), np.int64)
    for step in range(1, n):
        goes_on = (after := following(rows)) >= 0
        rows = np.where(goes_on, after, rows)
        sums += goes_on * gamma**step * rewards[rows]
        steps += goes_on
    endings = (SampleBatch.TERMINATEDS, SampleBatch.TRUNCATEDS, SampleBatch.DONES)
    changed = {name: columns[name][rows] for name in endings if name in columns}
    return rows, {**changed, SampleBatch.REWARDS: sums.astype(np.float32), N_STEPS: steps}


def n_step_transitions(batch: SampleBatch, n: int, gamma: float) -> SampleBatch:
    """Returns a copy of `batch` in which each row spans up to `n` steps of its segment.

    A row's target is `rewards + gamma ** n_steps * value(new_obs)`, unless it is terminated.
    """
    rows, ends = np.arange(batch.count), batch.segment_ends()
    following = np.where(ends, -1, rows + 1).__getitem__
    lasts, changed = n_step_columns(batch, rows, following, check_count("n", n), gamma)
    apart = {SampleBatch.SEGMENT_END: np.ones_like(ends)}
    next_obs = {SampleBatch.NEXT_OBS: batch.next_obs_at(lasts)}
    return SampleBatch({**batch, **changed, **apart, **next_obs})


def compute_advantages(
    batch: SampleBatch,
    gamma: float,
    lambda_: float,
    rewards: str = SampleBatch.REWARDS,
    values: str = SampleBatch.VF_PREDS,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns GAE's advantages and value targets, from the columns `rewards` and `values` name.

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
