"""RLlib's `RolloutWorker`s in a `WorkerSet`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID, Batch, SampleBatch, per_policy
from rollflow.batches.sample_batch import from_rllib, with_policy_batches
from rollflow.core.errors import ConfigError, check_count, describe
from rollflow.core.imports import import_extra
from rollflow.envs.multi_agent import is_multi_agent
from rollflow.rllib.adapters.policy import RLlibPolicy
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.episodes import EpisodeSummary, FinishedEpisodes
from rollflow.workers import WorkerSet
from rollflow.workers.policy_holder import PolicyHolder

T = TypeVar("T")


def adapt_workers(worker: Any, num_workers: int | None = None) -> WorkerSet:
    """Returns a `WorkerSet` whose local worker wraps RLlib's old-stack `RolloutWorker`.

    It starts `num_workers` remote ones from the same arguments: by default, as many as the
    config's `num_env_runners`.
    """
    if not isinstance(worker, _rllib_worker_class()):
        raise ConfigError(
            f"adapt_workers wants one of RLlib's RolloutWorkers, in this process, not "
            f"{describe(worker)}. It starts the remote ones itself."
        )
    config = worker.config
    count = config.num_env_runners if num_workers is None else num_workers
    if check_count("num_workers", count, least=0) and config.observation_filter != "NoFilter":
        raise ConfigError(
            "RLlib's 'observation_filter' would differ from one remote worker to the next. "
            "Use no remote workers, or normalise in the environment."
        )
    if not count and worker.input_reader is None:
        raise ConfigError("This worker has no environment to sample. Ask for remote workers.")
    takes = inspect.signature(_rllib_worker_class()).parameters.keys() - {"kwargs"}
    arguments = {name: value for name, value in worker.creation_args().items() if name in takes}
    workers = WorkerSet(RLlibWorker(worker))
    if count:
        needs = config.num_cpus_per_env_runner, config.num_gpus_per_env_runner
        workers.start_remotes(_RemoteCopy, count, *needs, {**arguments, "num_workers": count})
    return workers


def _rllib_worker_class() -> Any:
    return import_extra("ray.rllib.evaluation", "rllib", "adapt_workers").RolloutWorker


class RLlibWorker(PolicyHolder):
    """A worker that samples with RLlib's, `wrapped`, and holds its policies as `RLlibPolicy`s."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__()
        self.wrapped = wrapped
        self.worker_index = wrapped.worker_index
        self._has_many_agents = is_multi_agent(wrapped.env)
        self.hooks = Hooks(None)  # RLlib's worker and policies call RLlib's callbacks.
        if len(wrapped.policy_map) > wrapped.config.policy_map_capacity:
            raise ConfigError("Raise 'policy_map_capacity', so that RLlib keeps every policy.")
        self.policy_map = {name: RLlibPolicy(policy) for name, policy in wrapped.policy_map.items()}
        self.policies_to_train = [
            n for n in self.policy_map if n in wrapped.get_policies_to_train()
        ]
        self.become_global_worker()

    def sample(self) -> Batch:
        """Returns one of RLlib's fragments as our batch, with a `weights_version` column."""
        self.become_global_worker()
        self._check_took_weights()
        with self.policies_locked():
            batch = from_rllib(self.wrapped.sample())
            batches = per_policy(batch)
            for name, rows in batches.items():
                version = self.policy_map[name].weights_version
                rows[SampleBatch.WEIGHTS_VERSION] = np.full(rows.count, version)
        is_one_agent = not self._has_many_agents and batches.keys() == {DEFAULT_POLICY_ID}
        return batches[DEFAULT_POLICY_ID] if is_one_agent else with_policy_batches(batch, batches)

    def take_episodes(self) -> FinishedEpisodes:
        """Returns the episodes that have ended since the last call."""
        latest = [_summary(one) for one in self.wrapped.get_metrics() if not one.episode_faulty]
        return FinishedEpisodes(len(latest), [*latest])

    def set_global_vars(self, global_vars: Mapping[str, Any]) -> None:
        """Gives the values that schedules follow to RLlib's worker and its policies."""
        self.wrapped.global_vars.update(global_vars)
        super().set_global_vars(global_vars)

    def foreach_env(self, fn: Callable[[Any], T]) -> list[T]:
        """Returns `fn(env)` for each environment."""
        return self.wrapped.foreach_env(fn)

    def stop(self) -> None:
        """Stops any learner thread, and RLlib's worker."""
        super().stop()
        self.wrapped.stop()


class _RemoteCopy(RLlibWorker):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(_rllib_worker_class()(**arguments))


def _summary(episode: Any) -> EpisodeSummary:
    by_policy: dict[str, tuple[float, int]] = {}
    for (_, policy_id), reward in episode.agent_rewards.items():
        total, agents = by_policy.get(policy_id, (0.0, 0))
        by_policy[policy_id] = total + reward, agents + 1
    return EpisodeSummary(
        episode.episode_reward, episode.episode_length, 0, episode.custom_metrics, by_policy
    )
