"""Logged data: reading it, writing it, and estimating a policy's return from it."""

from rollflow.offline.estimators import estimate_return, importance_sampling
from rollflow.offline.reading import read_episodes
from rollflow.offline.trajectories import DatasetError

__all__ = ["DatasetError", "estimate_return", "importance_sampling", "read_episodes"]
