"""Returns and advantages, over flat rows that are cut into segments.

They take NumPy arrays, or tensors that stay on their device.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rollflow.batches.columns import check_one_per_row
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import Array, as_type, copy_of, is_tensor, namespace
from rollflow.core.errors import check_count

N_STEPS = "n_steps"


def discounted_sums(terms: Array, discounts: Array) -> Array:
    """Solves `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, with 0 after the last row.

    Both arrays have the shape [rows]. Each pass doubles the horizon, so a segment of n rows takes
    log2(n) array operations.
    """
    check_one_per_row(terms=terms, discounts=discounts)
    sums, weights = (copy_of(as_type(array, "float64")) for array in (terms, discounts))
    reach = 1
    # On a device, the passes that change nothing cost less than asking whether they would.
    while reach < len(sums) and (is_tensor(sums) or weights[:-reach].any()):
        sums[:-reach] += weights[:-reach] * sums[reach:]
        weights[:-reach] = weights[:-reach] * weights[reach:]
        reach *= 2
    return sums


def generalized_advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminateds: Array,
    segment_ends: Array,
    gamma: float,
    lambda_: float,
) -> Array:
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
    td_errors = _td_errors(rewards, values, next_values, terminateds, gamma)
    carried = gamma * lambda_ * _goes_on(terminateds, segment_ends)
    return as_type(discounted_sums(td_errors, carried), "float32")


def _td_errors(
    rewards: Array, values: Array, next_values: Array, terminateds: Array, gamma: float
) -> Array:
    has_ended, next_values = as_type(terminateds, "bool"), as_type(next_values, "float64")
    return rewards + gamma * namespace(has_ended).where(has_ended, 0.0, next_values) - values


def _goes_on(terminateds: Array, segment_ends: Array) -> Array:
    """1 where the next row is the next step, and 0 elsewhere."""
    return as_type(~namespace(terminateds).logical_or(segment_ends, terminateds), "float64")


def vtrace(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminateds: Array,
    segment_ends: Array,
    log_ratios: Array,
    gamma: float,
    lambda_: float = 1.0,
    rho_limit: float = 1.0,
    trace_limit: float = 1.0,
) -> tuple[Array, Array]:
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
    xp, log_ratios = namespace(values), as_type(log_ratios, "float64")
    rho, trace = (xp.exp(xp.clip(log_ratios, None, math.log(x))) for x in (rho_limit, trace_limit))
    td_errors = _td_errors(rewards, values, next_values, terminateds, gamma)
    carried = gamma * lambda_ * _goes_on(terminateds, segment_ends)
    corrections = discounted_sums(rho * td_errors, carried * trace)
    advantages = td_errors + carried * xp.roll(corrections, -1)
    return as_type(values + corrections, "float32"), as_type(advantages, "float32")


def n_step_columns(
    columns: Mapping[str, Any],
    rows: Array,
    following: Callable[[Array], Array],
    n: int,
    gamma: float,
) -> tuple[Array, dict[str, Array]]:
    """Returns the last row that each of `rows` reaches in `n` steps, and the changed columns.

    `following` gives each row's next, or -1 where its episode or the known steps end.
    """
    xp, rewards = namespace(rows), columns[SampleBatch.REWARDS]
    sums, steps = as_type(rewards[rows], "float64"), xp.ones_like(rows)
    for step in range(1, n):
        goes_on = (after := following(rows)) >= 0
        rows = xp.where(goes_on, after, rows)
        sums += as_type(goes_on, "float64") * gamma**step * rewards[rows]
        steps += goes_on
    endings = (SampleBatch.TERMINATEDS, SampleBatch.TRUNCATEDS, SampleBatch.DONES)
    changed = {name: columns[name][rows] for name in endings if name in columns}
    return rows, {**changed, SampleBatch.REWARDS: as_type(sums, "float32"), N_STEPS: steps}


def n_step_transitions(batch: SampleBatch, n: int, gamma: float) -> SampleBatch:
    """Returns a copy of `batch` in which each row spans up to `n` steps of its segment.

    A row's target is `rewards + gamma ** n_steps * value(new_obs)`, unless it is terminated.
    """
    xp = namespace(ends := batch.segment_ends())
    rows = xp.arange(batch.count, device=batch.device)
    following = xp.where(ends, -1, rows + 1).__getitem__
    lasts, changed = n_step_columns(batch, rows, following, check_count("n", n), gamma)
    apart = {SampleBatch.SEGMENT_END: xp.ones_like(ends)}
    next_obs = {SampleBatch.NEXT_OBS: batch.next_obs_at(lasts)}
    return SampleBatch({**batch, **changed, **apart, **next_obs})


def compute_advantages(
    batch: SampleBatch,
    gamma: float,
    lambda_: float,
    rewards: str = SampleBatch.REWARDS,
    values: str = SampleBatch.VF_PREDS,
) -> tuple[Array, Array]:
    """Returns GAE's advantages and value targets, from the columns `rewards` and `values` name.

    A segment that ends without terminating takes its bootstrap from the column `next_<values>`.
    """
    xp = namespace(ends := batch.segment_ends())
    terminateds = _terminateds(batch, xp.zeros_like(ends))
    next_values, cut_short = xp.roll(batch[values], -1), ends & ~terminateds
    if f"next_{values}" in batch:
        next_values = xp.where(cut_short, batch[f"next_{values}"], next_values)
    elif cut_short.any():
        raise ValueError(
            f"Row {cut_short.tolist().index(True)} ends a segment without terminating, so its "
            f"return needs the value of its next observation. Add a column 'next_{values}'."
        )
    advantages = generalized_advantages(
        batch[rewards], batch[values], next_values, terminateds, ends, gamma, lambda_
    )
    return advantages, as_type(advantages + batch[values], "float32")


def _terminateds(batch: SampleBatch, never: Array) -> Array:
    if SampleBatch.TERMINATEDS in batch:
        return as_type(batch[SampleBatch.TERMINATEDS], "bool")
    dones, truncateds = (batch.get(n, never) for n in (SampleBatch.DONES, SampleBatch.TRUNCATEDS))
    return as_type(dones, "bool") & ~as_type(truncateds, "bool")
