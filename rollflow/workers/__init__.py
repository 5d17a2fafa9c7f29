"""Workers that sample, in this process or as Ray actors, and how weights reach them."""

from rollflow.sampling.callbacks import Callbacks
from rollflow.sampling.episodes import Episode, EpisodeSummary, FinishedEpisodes
from rollflow.workers.global_worker import get_global_worker
from rollflow.workers.opponents import AgainstOpponents
from rollflow.workers.policy_specs import PolicySpec
from rollflow.workers.rollout_worker import RolloutWorker
from rollflow.workers.worker_set import WorkerSet

__all__ = [
    "AgainstOpponents",
    "Callbacks",
    "Episode",
    "EpisodeSummary",
    "FinishedEpisodes",
    "PolicySpec",
    "RolloutWorker",
    "WorkerSet",
    "get_global_worker",
]
