"""Those of RLlib 1.x's operators whose arguments or results differ from Rollflow's."""

import contextlib
import math
import queue
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from rollflow import batches, execution
from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator, metrics_context
from rollflow.dataflow.metrics import Timer
from rollflow.execution import replay_actors
from rollflow.execution.common import STEPS_SAMPLED_COUNTER, Info
from rollflow.rllib.configs.keys import is_set
from rollflow.rllib.sample_batch import with_rllibs_names
from rollflow.workers.global_worker import get_global_worker


def StandardMetricsReporting(
    train_op: LocalIterator[Any],
    workers: Any,
    config: Config,
    selected_workers: Any = None,
    by_steps_trained: bool = False,
) -> LocalIterator[dict[str, Any]]:
    """Rollflow's, with RLlib's keys for the length of an iteration."""
    settings: dict[str, Any] = {k: v for k, v in config.items() if np.isscalar(v) and is_set(v)}
    steps = (
        settings.get("timesteps_per_iteration", 0),
        settings.get("min_sample_timesteps_per_reporting", 0),
    )
    if trained := settings.get("min_train_timesteps_per_reporting"):
        train_op = train_op.filter(
            execution.OncePerTimestepsElapsed(trained, by_steps_trained=True)
        )
    settings["timesteps_per_iteration"] = max(steps)
    return execution.StandardMetricsReporting(
        train_op, workers, settings, selected_workers or None, by_steps_trained
    )


class CollectMetrics(execution.CollectMetrics):
    """Rollflow's, which has no use for a timeout."""

    def __init__(
        self,
        workers: Any,
        min_history: int = 100,
        timeout_seconds: Any = None,
        keep_per_episode_custom_metrics: bool = False,
        selected_workers: Any = None,
        by_steps_trained: bool = False,
    ) -> None:
        super().__init__(workers, min_history, selected_workers, by_steps_trained)


class OncePerTimestepsElapsed(execution.OncePerTimestepsElapsed):
    """Rollflow's, with RLlib's keyword."""

    def __init__(self, delay_steps: int, by_steps_trained: bool = False) -> None:
        super().__init__(delay_steps, by_steps_trained)


class WaitUntilTimestepsElapsed:
    """For `filter`: true once more than `target_num_timesteps` have been sampled."""

    def __init__(self, target_num_timesteps: int) -> None:
        self._target = target_num_timesteps

    def __call__(self, item: Any) -> bool:
        return execution.get_shared_metrics().counters[STEPS_SAMPLED_COUNTER] > self._target


def Concurrently(
    ops: Sequence[LocalIterator[Any]], *, round_robin_weights: Any = None, **options: Any
) -> LocalIterator[Any]:
    """Rollflow's. Weights may be fractions, and become whole numbers in the same ratio."""
    if weights := round_robin_weights:
        exact = [w if w == "*" else Fraction(w).limit_denominator(1000) for w in weights]
        scale = math.lcm(*(w.denominator for w in exact if w != "*"))
        weights = [w if w == "*" else int(w * scale) for w in exact]
    return execution.Concurrently(ops, round_robin_weights=weights, **options)


class Enqueue(execution.Enqueue):
    """Rollflow's, with RLlib's keyword."""

    def __init__(self, output_queue: queue.Queue[Any]) -> None:
        super().__init__(output_queue)


class MixInReplay(execution.MixInReplay):
    """Rollflow's, which may also have no slots if it is to replay nothing."""

    def __init__(self, num_slots: int, replay_proportion: float) -> None:
        super().__init__(num_slots if replay_proportion else 1, replay_proportion)


def calculate_rr_weights(config: Config) -> list[float]:
    """Returns the turns of storing and of replaying that give the config's `training_intensity`."""
    sampled = (
        config["rollout_fragment_length"]
        * config["num_envs_per_worker"]
        * max(config["num_workers"], 1)
    )
    intensity = config["training_intensity"]
    return [1, intensity * sampled / config["train_batch_size"] if intensity else 1]


def synchronous_parallel_sample(
    worker_set: Any, *, max_agent_steps: Any = None, max_env_steps: Any = None, concat: bool = True
) -> Any:
    """Rollflow's, except that counting the steps is left to the caller."""
    with metrics_context():
        fragments = execution.synchronous_parallel_sample(
            worker_set=worker_set,
            max_env_steps=max_env_steps,
            max_agent_steps=max_agent_steps,
            concat=False,
        )
    return with_rllibs_names(batches.concat_samples(fragments)) if concat else fragments


def standardize_fields(samples: Any, fields: Sequence[str]) -> Any:
    """Returns the batch with these columns standardised."""
    return execution.StandardizeFields(fields)(samples)


def train_one_step(
    trainer: Any, train_batch: Any, policies_to_train: Collection[str] | None = None
) -> Info:
    """Trains these policies, or all trained ones, by the trainer's config. Returns `info`."""
    sizes = trainer.config.get("num_sgd_iter", 1), trainer.config.get("sgd_minibatch_size", 0)
    with trainer.workers.counting():
        return execution.TrainOneStep(trainer.workers, policies_to_train, *sizes)(train_batch)[1]


def _of_the_policies() -> dict[str, Any]:
    """Returns the settings that RLlib's policies apply themselves, and Rollflow's buffers do."""
    with contextlib.suppress(RuntimeError):  # There is no worker yet.
        configs = {name: policy.config for name, policy in get_global_worker().policy_map.items()}
        if any(config.get("n_step", 1) > 1 for config in configs.values()):
            steps = {name: config.get("n_step", 1) for name, config in configs.items()}
            return {"n_step": steps, "gamma": {name: c["gamma"] for name, c in configs.items()}}
    return {}


_BUFFER_ARGUMENTS = """
    num_shards learning_starts capacity replay_batch_size prioritized_replay_alpha
    prioritized_replay_beta prioritized_replay_eps replay_mode replay_sequence_length
    replay_burn_in replay_zero_init_states
""".split()


def _buffer_settings(arguments: Sequence[Any], keywords: Config) -> dict[str, Any]:
    settings = dict(zip(_BUFFER_ARGUMENTS, arguments, strict=False)) | dict(keywords)
    if settings.pop("replay_mode", "independent") != "independent":
        raise ConfigError("Each policy's rows are drawn independently. Leave 'replay_mode' out.")
    if (length := settings.pop("replay_sequence_length", 1)) > 1:
        settings["max_seq_len"] = length
    settings.pop("replay_zero_init_states", None)  # The policy's `zero_init_states` decides.
    return _of_the_policies() | {"burn_in": settings.pop("replay_burn_in", 0)} | settings


class MultiAgentReplayBuffer(batches.MultiAgentReplayBuffer):
    """Rollflow's buffer with RLlib's arguments. It applies the `n_step` of the policies."""

    replay_sequence_length = 1

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(**_buffer_settings(arguments, keywords))

    def replay(self) -> Any:
        drawn = super().replay()
        return drawn if drawn is None else with_rllibs_names(drawn)

    def stats(self, debug: bool = False) -> dict[str, int]:
        return super().stats()

    add = batches.MultiAgentReplayBuffer.add_batch


class _Shard(MultiAgentReplayBuffer, replay_actors.ReplayShard):
    """The buffer in a replay actor."""


class ReplayActor(execution.ReplayActor):
    """Rollflow's, with RLlib's arguments."""

    shard_class = _Shard

    @classmethod
    def remote(cls, *arguments: Any, **settings: Any) -> Any:
        """Starts an actor, and returns its handle."""
        return super().remote(**_buffer_settings(arguments, settings))


def create_colocated_actors(
    actor_specs: Sequence[tuple[Any, ...]], node: Any = None, **_: Any
) -> list[list[Any]]:
    """Starts `count` actors for each `(class, args, kwargs, count)`."""
    return [
        [kind.remote(*args, **kwargs) for _ in range(count)]
        for kind, args, kwargs, count in actor_specs
    ]


class LearnerThread(execution.LearnerThread):
    """Rollflow's, with RLlib's order of arguments."""

    def __init__(
        self,
        local_worker: Any,
        minibatch_buffer_size: int = 1,
        num_sgd_iter: int = 1,
        learner_queue_size: int = 16,
        learner_queue_timeout: Any = None,
    ) -> None:
        sizes = {"num_sgd_iter": num_sgd_iter, "learner_queue_size": learner_queue_size}
        super().__init__(local_worker, minibatch_buffer_size=minibatch_buffer_size, **sizes)  # type: ignore[arg-type]


class MultiGPULearnerThread(execution.MultiGPULearnerThread):
    """Rollflow's. The policy has the learning rate, and a batch may have any size."""

    def __init__(
        self,
        local_worker: Any,
        num_gpus: float = 1,
        lr: Any = None,
        train_batch_size: Any = None,
        **arguments: Any,
    ) -> None:
        arguments.setdefault("_fake_gpus", local_worker.config.get("_fake_gpus", False))
        super().__init__(local_worker, num_gpus=num_gpus, **arguments)


class ApexLearnerThread(execution.LearnerThread):
    """Takes `(actor, batch)`, and gives `(actor, new priorities, env steps, agent steps)`."""

    def __init__(self, local_worker: Any) -> None:
        super().__init__(local_worker, learner_queue_size=16)
        self.queue_timer, self.grad_timer, self.overall_timer = Timer(), Timer(), Timer()
        self.learner_queue_size, self.learner_info = _QueueSize(self), dict[str, Any]()

    def step(self) -> None:
        with self.overall_timer:
            with self.queue_timer:
                actor, batch = self.inqueue.get()
            with self.grad_timer:
                self.learner_info = info = self.local_worker.learn_on_batch(batch)
            rows = batches.per_policy(batch)
            priorities = {n: (rows[n]["batch_indexes"], one["td_error"]) for n, one in info.items()}
            self.weights_updated = True
            self.outqueue.put((actor, priorities, batch.count, batch.agent_steps()))
            self.inqueue.task_done()


class _QueueSize:
    def __init__(self, thread: ApexLearnerThread) -> None:
        self._queue = thread.inqueue

    def stats(self) -> dict[str, int]:
        return {"size_mean": self._queue.qsize()}
