"""Estimating a policy's return from another's episodes, by importance sampling (Precup 2000)."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.nests import leaves
from rollflow.offline.fitting import UnknownUnits, in_spaces, policy_columns
from rollflow.offline.reading import Dataset, Source
from rollflow.offline.trajectories import DatasetError
from rollflow.policies import Policy


def importance_sampling(
    log_ratios: Sequence[Any], rewards: Sequence[Any], gamma: float
) -> dict[str, float]:
    """Returns estimates of the discounted return, from each whole episode's steps.

    `log_ratios` are the logarithms of the policy's probability over the logged one. The keys are
    `logged`, `is`, `wis`, and `effective_episodes`: how many equal weights would be as reliable.
    """
    lengths = [len(one) for one in rewards]
    log_weights = [np.cumsum(np.asarray(one, np.float64)) for one in log_ratios]
    # Each step's summed weight. An episode that has ended keeps its last one.
    totals = np.full(max(lengths), -np.inf)
    of_the_ended = np.full(max(lengths) + 1, -np.inf)
    for length, own in zip(lengths, log_weights, strict=True):
        totals[:length] = np.logaddexp(totals[:length], own)
        of_the_ended[length] = np.logaddexp(of_the_ended[length], own[-1])
    totals = np.logaddexp(totals, np.logaddexp.accumulate(of_the_ended)[:-1])
    totals[totals == -np.inf] = 0  # No episode has any weight there.
    logged = plain = weighted = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for length, own, earned in zip(lengths, log_weights, rewards, strict=True):
            discounted = gamma ** np.arange(length) * np.asarray(earned, np.float64)
            logged += discounted.sum() / len(lengths)
            plain += np.where(discounted != 0, np.exp(own) * discounted, 0).sum() / len(lengths)
            weighted += np.exp(own - totals[:length]) @ discounted
    shares = np.exp([own[-1] - totals[-1] for own in log_weights])
    effective = 1 / (shares @ shares) if shares.any() else 0.0
    figures = {"logged": logged, "is": plain, "wis": weighted, "effective_episodes": effective}
    return {name: float(figure) for name, figure in figures.items()}


def estimate_return(
    policy: Policy,
    source: Source,
    episodes: int = 100,
    *,
    actions_in_input_normalized: bool | None = None,
    input_skip_damaged: bool = False,
) -> dict[str, float]:
    """Returns `importance_sampling` for a dataset's first whole `episodes`, and their number.

    It is for the policy as it explores or, if it draws from no distribution, for its best actions.
    """
    dataset, log_ratios, rewards = Dataset(source, input_skip_damaged), [], []
    with contextlib.closing(dataset.once()) as trajectories:  # type: ignore[type-var]
        whole = (one for one in trajectories if one.begins_episode and one.has_ended)
        for trajectory in itertools.islice(whole, check_count("episodes", episodes)):
            if SampleBatch.ACTION_LOGP not in trajectory.rows:
                raise DatasetError(
                    f"{trajectory.origin} has neither 'action_logp' nor 'action_prob', so no "
                    "importance weights can be had."
                )
            try:
                rows = in_spaces(policy, trajectory, actions_in_input_normalized)
                if not np.isfinite(rows[SampleBatch.ACTION_LOGP]).all():
                    raise ValueError("an action's probability is 0, or is no number")
            except UnknownUnits:
                raise
            except ValueError as error:
                dataset.on_damage(trajectory.origin, error)
                continue
            log_ratios.append(_log_probabilities(policy, rows) - rows[SampleBatch.ACTION_LOGP])
            rewards.append(rows[SampleBatch.REWARDS])
    if not rewards:
        raise DatasetError(f"{dataset.name} holds no whole episode.")
    return importance_sampling(log_ratios, rewards, policy.config["gamma"]) | {
        "episodes": len(rewards)
    }


def _log_probabilities(policy: Policy, rows: SampleBatch) -> np.ndarray:
    likeliest, columns = policy_columns(policy, rows)
    if SampleBatch.ACTION_LOGP in columns:
        return columns[SampleBatch.ACTION_LOGP]
    pairs = list(zip(leaves(likeliest), leaves(rows[SampleBatch.ACTIONS]), strict=True))
    if any(taken.dtype.kind == "f" for _, taken in pairs):
        raise ConfigError(
            f"{type(policy).__name__}'s continuous actions have no density, so its return cannot "
            "be estimated by importance sampling."
        )
    is_same = np.all([(own == taken).reshape(rows.count, -1).all(1) for own, taken in pairs], 0)
    return np.where(is_same, 0.0, -np.inf)
