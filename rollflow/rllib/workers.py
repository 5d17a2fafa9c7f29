"""RLlib 1.x's `RolloutWorker` and `WorkerSet`, and collecting their episodes."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rollflow import workers
from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.settings import Config, merged, refuse_unknown_keys
from rollflow.execution.metric_ops import summarize_episodes as summarized
from rollflow.offline.logged_input import LoggedFragments
from rollflow.rllib.callbacks import EXTRAS, call_hook, users_callbacks, without_lists
from rollflow.rllib.configs.defaults import COMMON_CONFIG
from rollflow.rllib.configs.keys import check_keys
from rollflow.rllib.configs.translation import as_rllib, for_rollflow
from rollflow.rllib.env_creation import Creator, users_envs
from rollflow.rllib.environments import BaseEnv, EnvContext, OldInterface
from rollflow.rllib.logged_data import IOContext, Trajectories
from rollflow.rllib.members import with_advice
from rollflow.rllib.policies.base import Policy
from rollflow.rllib.policies.gradient import GradientPolicy
from rollflow.rllib.preprocessors import NoPreprocessor
from rollflow.rllib.sample_batch import with_rllibs_names
from rollflow.sampling.episodes import EpisodeSummary, FinishedEpisodes
from rollflow.sampling.postprocessing import overrides_trajectory
from rollflow.workers.calls import call_all
from rollflow.workers.policy_setup import WORKER_WIDE_KEYS, Specs
from rollflow.workers.policy_specs import as_ids, as_specs

_CONFIG_KEYS = {
    "num_envs": "num_envs_per_worker",
    "episode_horizon": "horizon",
    "model_config": "model",
    "input_creator": "input",
    "extra_python_environs": "extra_python_environs_for_worker",
}
_OF_MANY_AGENTS = "policy_mapping_fn", "policies_to_train", "count_steps_by", "observation_fn"
_UNUSED = "tf_session_creator", "log_dir", "validate_env", "recreated_worker"
_SIZES = "rollout_fragment_length", "num_envs_per_worker"
_FOR_USERS_CODE = ["infos", "prev_actions", "prev_rewards"]


def policy_specs(config: Config, usual: Any, finish: Any = None) -> Specs:
    """Returns each policy's class and whole config, from a config in RLlib's form."""
    specs, shared = {}, config | {"multiagent": COMMON_CONFIG["multiagent"]}  # type: ignore[operator]
    for name, spec in as_specs(config["multiagent"]["policies"] or [DEFAULT_POLICY_ID]).items():
        cls, own = spec.policy_class or usual, as_rllib(spec.config or {})
        check_keys(own, None)
        if not issubclass(cls, Policy):
            raise TypeError(f"{cls.__name__} is no subclass of rollflow.rllib.policy.Policy.")
        its = shared
        if (
            config["exploration_config"]["type"] not in getattr(cls, "explorations", ())
            and cls is not usual
        ):
            its = {key: value for key, value in shared.items() if key != "exploration_config"}
        its = for_rollflow(cls.completed(merged(its, own)), finish)
        is_users = overrides_trajectory(cls) or not issubclass(cls, GradientPolicy)
        if is_users or config["callbacks"] or not _has_stock_loss(cls):
            its["extra_columns"] = list(
                dict.fromkeys([*its.get("extra_columns", ()), *_FOR_USERS_CODE])
            )
        for key in (
            *WORKER_WIDE_KEYS,
            "multiagent",
            "seed",
            "num_workers",
            "env",
            "input",
            "output",
            *_SIZES,
        ):
            del its[key]
        specs[name] = spec._replace(policy_class=cls, config=its)
    return specs


def _has_stock_loss(cls: Any) -> bool:
    return cls.loss.__module__.startswith("rollflow.")


def worker_arguments(config: Config, env: Any, policy_spec: Any) -> dict[str, Any]:
    """Returns the arguments of Rollflow's worker, for an incomplete config in RLlib's form."""
    usual = None if isinstance(policy_spec, Mapping) else policy_spec
    config = merged(merged(COMMON_CONFIG, getattr(usual, "rllib_defaults", {})), as_rllib(config))
    if usual is None:
        config["multiagent"]["policies"] = policy_spec
    ours = for_rollflow(config)
    ours["multiagent"]["policies"] = None
    return {
        "env_creator": Creator(as_rllib(ours), env),
        "policy_spec": policy_specs(config | {"callbacks": ours["callbacks"]}, usual),
        "policy_config": ours,
        "rollout_fragment_length": ours["rollout_fragment_length"],
        "num_envs": ours["num_envs_per_worker"],
    }


@with_advice
class RolloutWorker(workers.RolloutWorker):
    """Takes RLlib's keywords, each of which replaces its key in `policy_config`."""

    def __init__(
        self,
        *,
        env_creator: Any,
        policy_spec: Any = None,
        policy_config: Config | None = None,
        worker_index: int = 0,
        spaces: Any = None,
        **more: Any,
    ) -> None:
        # A trainer has translated everything, and gives the spaces in the specs.
        if isinstance(env_creator, Creator) or spaces == (None, None):
            given = {"env_creator": env_creator, "policy_spec": policy_spec, "spaces": spaces}
            given |= {"policy_config": policy_config, **more}
        else:
            policy_spec = more.pop("policy", policy_spec)
            config = merged(policy_config or {}, {"num_workers": 0, "rollout_fragment_length": 100})
            config["multiagent"] = config.get("multiagent", {})
            refuse_unknown_keys(more, [*COMMON_CONFIG, *_CONFIG_KEYS, *_OF_MANY_AGENTS, *_UNUSED])
            for key in more.keys() - _UNUSED:
                section = config["multiagent"] if key in _OF_MANY_AGENTS else config
                section[_CONFIG_KEYS.get(key, key)] = more[key]
            check_keys(config, None)
            given = worker_arguments(config, env_creator, policy_spec)
        is_a_drivers = not worker_index and isinstance(env_creator, Creator)
        variables = given["policy_config"][
            f"extra_python_environs_for_{'driver' if is_a_drivers else 'worker'}"
        ]
        os.environ.update({name: str(value) for name, value in variables.items()})
        super().__init__(**given, worker_index=worker_index)

    @functools.cached_property
    def _sampler(self) -> Any:
        sampler = vars(self)["_sampler"] = vars(workers.RolloutWorker)["_sampler"].func(self)
        self.foreach_env_with_context(
            lambda env, context: call_hook(
                self.hooks,
                "on_sub_environment_created",
                worker=self,
                sub_environment=env,
                env_context=context,
            )
        )
        return sampler

    def sample(self) -> Any:
        """Returns one fragment."""
        if self.config["fake_sampler"] and "fake fragment" in self.scratch:
            return self.scratch["fake fragment"]
        if creator := self.config.get("input_creator"):
            if "reader" not in self.scratch:
                reader = Trajectories(
                    creator(IOContext(None, self.policy_config, self.worker_index, self))
                )
                settings = self.data_config | {
                    "actions_in_input_normalized": self.policy_config["actions_in_input_normalized"]
                }
                self.scratch["reader"] = LoggedFragments(
                    self, reader, self.rollout_fragment_length, settings
                )
            batch = self.scratch["reader"].next()
        else:
            batch = super().sample()
        if self.config["fake_sampler"]:
            self.scratch["fake fragment"] = batch
        return with_rllibs_names(batch)

    def sample_with_count(self) -> tuple[Any, int]:
        """Returns a fragment, and its number of steps."""
        return (batch := self.sample()), batch.count

    @property
    def policy_config(self) -> dict[str, Any]:
        """A copy of its config, in RLlib's form."""
        return as_rllib(self.config)

    @property
    def rollout_fragment_length(self) -> int:
        """The steps in a fragment, over all its environments."""
        return self._length * self._num_envs

    @property
    def preprocessors(self) -> dict[str, Any]:
        """What turns an observation into each policy's, by policy id."""
        return {
            n: p.preprocessor or NoPreprocessor(p.observation_space)
            for n, p in self.policy_map.items()
        }

    @property
    def callbacks(self) -> Any:
        """The user's callbacks."""
        return users_callbacks(self.hooks)

    @property
    def env(self) -> Any:
        """Its first environment. One of Gymnasium's is shown with Gym's old interface."""
        env = self.foreach_env(lambda env: env)[0]
        return OldInterface(env) if type(env).__module__.startswith("gymnasium.") else env

    @property
    def async_env(self) -> BaseEnv:
        """Its environments, as callbacks get them."""
        return BaseEnv(self)

    def _members(self) -> list[Any]:
        """Returns each environment as the user's creator made it."""
        return [env for member in super()._members() for env in users_envs(member)]

    def set_policy_mapping_fn(self, policy_mapping_fn: Any = None) -> None:
        """Sets this worker's mapping, unless that is None."""
        self.policy_mapping_fn = policy_mapping_fn or self.policy_mapping_fn

    def set_is_policy_to_train(self, is_policy_to_train: Collection[str] | None = None) -> None:
        """Sets the ids of the policies that this worker trains, unless that is None."""
        if is_policy_to_train is not None:
            self.policies_to_train = as_ids("policies_to_train", is_policy_to_train)

    set_policies_to_train = set_is_policy_to_train

    def foreach_env_with_context(self, func: Callable[[Any, EnvContext], Any]) -> list[Any]:
        """Returns `func(env, env_context)` for each environment."""
        settings, count = self.config["env_config"], self.config["num_workers"]
        envs = enumerate(self.foreach_env(lambda env: env))
        return [
            func(env, EnvContext(settings, self.worker_index, n, False, count)) for n, env in envs
        ]

    def for_policy(
        self, func: Callable[..., Any], policy_id: str = DEFAULT_POLICY_ID, **kwargs: Any
    ) -> Any:
        """Returns `func(policy)`."""
        return func(self.get_policy(policy_id), **kwargs)

    def foreach_policy_to_train(self, func: Callable[[Any, str], Any]) -> list[Any]:
        """Returns `func(policy, policy_id)` for each of `policies_to_train`."""
        return self.foreach_trainable_policy(func)

    def get_metrics(self) -> list[EpisodeSummary]:
        """Returns the episodes that have ended since the last call."""
        return self.take_episodes().latest


class WorkerSet(workers.WorkerSet):
    """Rollflow's set of workers, which can also be made as RLlib's is, by keywords."""

    worker_class = RolloutWorker

    def __init__(
        self,
        local_worker: Any = None,
        remote_workers: Sequence[Any] | None = None,
        *,
        env_creator: Any = None,
        policy_class: Any = None,
        trainer_config: Config | None = None,
        num_workers: int = 0,
        **_: Any,
    ) -> None:
        self.recent: list[EpisodeSummary] = []
        """The episodes that `take_episodes` gave, with their lists and media."""
        if env_creator is None:
            super().__init__(local_worker, remote_workers)
            return
        config = merged(trainer_config or {}, {"num_workers": num_workers})
        arguments = worker_arguments(config, env_creator, policy_class)
        super().__init__(RolloutWorker(**arguments))
        if num_workers:
            self.start_remotes(
                RolloutWorker, num_workers, config.get("num_cpus_per_worker", 1), 0, arguments
            )

    _from_existing = vars(workers.WorkerSet)["from_existing"]

    def take_episodes(self, remote_workers: Sequence[Any] | None = None) -> FinishedEpisodes:
        total, latest = super().take_episodes(remote_workers)
        kept = self.local_worker().config.get("metrics_num_episodes_for_smoothing", 100)
        self.recent = (self.recent + latest)[-max(kept, len(latest)) :]
        return FinishedEpisodes(total, with_numbers_only(latest))

    def sync_weights(
        self,
        policies: Collection[str] | None = None,
        *given: Any,
        from_worker: Any = None,
        **more: Any,
    ) -> None:
        """Sends the local weights, or those of `from_worker`, to the remote workers."""
        if from_worker is not None:
            self.local_worker().set_weights(from_worker.get_weights(policies))
        super().sync_weights(policies, *given, **more)

    def foreach_worker_with_index(self, func: Callable[[Any, int], Any]) -> list[Any]:
        """Returns `func(worker, index)` for each worker."""
        return self.foreach_worker(lambda worker: func(worker, worker.worker_index))

    def foreach_policy_to_train(self, func: Callable[[Any, str], Any]) -> list[Any]:
        """Returns `func(policy, policy_id)` for every worker's `policies_to_train`."""
        return self.foreach_trainable_policy(func)

    def foreach_env(self, func: Callable[[Any], Any]) -> list[list[Any]]:
        """Returns a list of `func(env)` for each worker that samples."""
        return call_all(self.sampling_workers(), "foreach_env", func)

    def foreach_env_with_context(self, func: Callable[[Any, Any], Any]) -> list[list[Any]]:
        """Returns a list of `func(env, env_context)` for each worker that samples."""
        return call_all(self.sampling_workers(), "foreach_env_with_context", func)

    def trainable_policies(self) -> list[str]:
        """Returns `policies_to_train`."""
        return self.local_worker().policies_to_train


def with_numbers_only(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    """Returns the episodes with custom metrics that Rollflow's summaries take."""
    return [one._replace(custom_metrics=without_lists(one.custom_metrics)) for one in episodes]


def episode_lists(
    episodes: Sequence[EpisodeSummary], keeps_custom_metrics: bool = False
) -> dict[str, Any]:
    """Returns the keys of RLlib's results that ours lack: lists, and each policy's extremes."""
    lists: dict[str, dict[str, list[Any]]] = {
        "hist_data": {},
        "media": {},
        "custom": {},
        "policy": {},
    }
    for episode in episodes:
        metrics: dict[str, Any] = dict(episode.custom_metrics or {})
        own = metrics.pop(EXTRAS, {})
        for key, values in own.get("hist_data", {}).items():
            lists["hist_data"].setdefault(key, []).extend(values)
        means = {name: total / count for name, (total, count) in (episode.by_policy or {}).items()}
        for group, values in (
            ("media", own.get("media", {})),
            ("custom", metrics),
            ("policy", means),
        ):
            for key, value in values.items():
                lists[group].setdefault(key, []).append(value)
    hist = lists["hist_data"] | {f"policy_{name}_reward": x for name, x in lists["policy"].items()}
    hist["episode_reward"] = [episode.reward for episode in episodes]
    hist["episode_lengths"] = [episode.length for episode in episodes]
    return {
        "hist_stats": hist,
        "episode_media": lists["media"],
        "policy_reward_min": {name: min(each) for name, each in lists["policy"].items()},
        "policy_reward_max": {name: max(each) for name, each in lists["policy"].items()},
    } | ({"custom_metrics": lists["custom"]} if keeps_custom_metrics else {})


def collect_episodes(
    local_worker: Any = None, remote_workers: Sequence[Any] | None = None, *_: Any, **__: Any
) -> tuple[list[EpisodeSummary], list[Any]]:
    """Returns the episodes that these workers have ended, and an empty list of late ones."""
    each = call_all(
        [w for w in (local_worker, *(remote_workers or ())) if w is not None], "get_metrics"
    )
    return [episode for episodes in each for episode in episodes], []


def summarize_episodes(
    episodes: Sequence[EpisodeSummary], new_episodes: Any = None, keep_custom_metrics: bool = False
) -> dict[str, Any]:
    """Returns the episode keys of a result."""
    count = {"episodes_this_iter": len(episodes if new_episodes is None else new_episodes)}
    lists = episode_lists(episodes, keep_custom_metrics)
    return summarized(with_numbers_only(episodes)) | lists | count


def collect_metrics(
    local_worker: Any = None, remote_workers: Any = None, *_: Any, **__: Any
) -> dict[str, Any]:
    """Returns the episode keys for what these workers have ended since the last call."""
    return summarize_episodes(collect_episodes(local_worker, remote_workers)[0])
