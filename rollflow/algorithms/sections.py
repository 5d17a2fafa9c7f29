"""Config keys, defaults and small helpers that several algorithms share."""

import math
from typing import Any

from rollflow.core.settings import Config, CountOrZero, Section, Size, SmallCount
from rollflow.workers import WorkerSet


class AsyncConfig(Section):
    max_requests_in_flight_per_worker: SmallCount = 2
    """With more than 1, a worker has its next job while the driver handles the last."""


class LocalTrainingConfig(Section):
    num_sgd_iter: Size = 1
    """A worker's epochs over each of its fragments."""
    sgd_minibatch_size: CountOrZero = 0
    """Rows per gradient step. 0 is the whole fragment."""


LOCAL_TRAINING_DEFAULTS: Config = {
    "num_workers": 2,
    "rollout_fragment_length": 10,
    "timesteps_per_iteration": 4096,
    "lambda": 1.0,
    "entropy_coeff": 0.01,
    "grad_clip": 40,
}


def without_its_actor(item: tuple[Any, Any]) -> Any:
    return item[1]


def steps_in_flight(workers: WorkerSet, config: Config) -> int:
    """How many steps the workers have been asked for at any time."""
    sizes = config["rollout_fragment_length"], config["num_envs_per_worker"]
    fragment = math.prod(size for size in sizes if size != "auto")
    return fragment * len(workers.sampling_workers()) * config["max_requests_in_flight_per_worker"]
