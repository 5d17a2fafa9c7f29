"""The interquartile mean over seeds, and its bootstrap interval (Agarwal et al. 2021)."""

import numpy as np

CONFIDENCE = 0.95


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Returns the mean along the first axis, without its lowest and highest quarters."""
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut].mean(axis=0)


def bootstrap_interval(scores: np.ndarray, resamples: int = 50_000) -> np.ndarray:
    """Returns the two ends of the percentile interval of `interquartile_mean`.

    It does not depend on the order of the scores, and is the same each time.
    """
    count, cut = len(scores), len(scores) // 4
    draws = np.random.default_rng(0).integers(count, size=(resamples, count), dtype=np.int32)
    # With the scores sorted, a resample's middle half is the same ranks in every column.
    middle = np.sort(draws, axis=1)[:, cut : count - cut]
    weights = np.zeros((resamples, count))
    np.add.at(weights, (np.arange(resamples)[:, None], middle), 1 / middle.shape[1])
    ordered = np.sort(scores, axis=0)
    tail = (1 - CONFIDENCE) / 2
    return np.quantile(weights @ ordered, [tail, 1 - tail], axis=0).clip(ordered[0], ordered[-1])
