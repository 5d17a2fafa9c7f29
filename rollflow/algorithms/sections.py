"""Config keys and defaults that several algorithms share."""

from rollflow.core.settings import Config, Count, CountOrZero, Section


class AsyncConfig(Section):
    max_requests_in_flight_per_worker: Count = 2
    """With more than 1, a worker has its next job while the driver handles the last."""


class LocalTrainingConfig(Section):
    num_sgd_iter: Count = 1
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
