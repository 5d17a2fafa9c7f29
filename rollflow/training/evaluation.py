"""Measuring a policy on episodes of its own, with no effect on training."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import Field, field_validator, model_validator

from rollflow.core.errors import ConfigError, check_count
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, Count, CountOrZero, Section, Seed, WorkerCount, merged
from rollflow.envs.agent_spaces import fits
from rollflow.envs.creation import EnvContext, EnvCreator
from rollflow.envs.external import ExternalEnv
from rollflow.execution.metric_ops import summarize_episodes
from rollflow.learning.placement import ON_THE_CPU
from rollflow.offline.config import DataConfig
from rollflow.policies import Policy
from rollflow.policies.randomness import generators_kept
from rollflow.sampling import env_statistics
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.env_statistics import Statistics
from rollflow.sampling.episodes import EpisodeSummary
from rollflow.training.evaluation_episodes import EpisodeCounter, Show, StopSampling, skip_idle_envs
from rollflow.workers import PolicySpec, RolloutWorker
from rollflow.workers.config import SamplingConfig
from rollflow.workers.global_worker import global_worker_kept
from rollflow.workers.league import PolicyCopy

# Atari's customary limit. A greedy policy can loop for ever where there is no time limit.
LONGEST_EPISODE = 108_000
_STEPS_AT_A_TIME = 32
EPISODE_LISTS = ("episode_rewards", "episode_lengths")


class EvaluationConfig(Section):
    """When and how a trainer evaluates its policies."""

    evaluation_interval: CountOrZero | None = None
    """Evaluates after every this many iterations."""
    evaluation_duration: Count = 10
    """Episodes per evaluation."""
    evaluation_seed: Seed | None = None
    """Makes every evaluation play from [the same starting states](best-policy.md)."""
    evaluation_config: dict[str, Any] = Field(default_factory=dict)
    """Changes to `env_config` for evaluation; `explore`, which is false there; and a `task` to keep
    in place of the [curriculum's](curricula.md)."""

    evaluation_num_workers: WorkerCount = 0
    """Ray actors that share an evaluation's episodes. With 0, this process plays them."""
    evaluation_parallel_to_training: bool = False
    """Has those workers play during the iteration, with the weights from before it."""

    @model_validator(mode="after")
    def _parallel_needs_workers(self) -> "EvaluationConfig":
        if self.evaluation_parallel_to_training and not self.evaluation_num_workers:
            raise ValueError("'evaluation_parallel_to_training' needs 'evaluation_num_workers'.")
        return self

    @field_validator("evaluation_config")
    @classmethod
    def _only_what_can_differ(cls, changes: dict[str, Any]) -> dict[str, Any]:
        if not changes.keys() <= {"env_config", "explore", "task"}:
            raise ValueError("should hold only 'env_config', 'explore' and 'task'")
        SamplingConfig.read(changes, "evaluation_config.")
        return changes


class Played(NamedTuple):
    """The episodes of an evaluation, or of one worker's share of it."""

    episodes: list[EpisodeSummary]
    cut_short: int


@dataclasses.dataclass(frozen=True)
class EvaluationTask:
    """Copies of some policies, and the episodes that they are to play in a new environment.

    `statistics` gives each training worker's `env_statistics`, and is called only if needed.
    """

    specs: dict[str, PolicySpec]
    states: dict[str, Any]
    env: Any
    config: Config
    episodes: int
    statistics: Callable[[], list[Statistics | None]]
    env_task: Any = None
    snapshots: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    worker_class: type[RolloutWorker] = RolloutWorker
    part: tuple[int, int] = (0, 1)
    """With `evaluation_seed`: which share of the episodes it plays, and of how many shares."""

    @classmethod
    def of(
        cls,
        policies: Mapping[str, Policy],
        env: Any,
        config: Config,
        episodes: int,
        seed: int | None,
        statistics: Callable[[], list[Statistics | None]],
    ) -> "EvaluationTask":
        """Copies the policies as they are now. `config` is the run's."""
        episodes = check_count("The number of episodes", episodes)
        changes = dict(config.get("evaluation_config", {}))
        env_task, config = changes.pop("task", None), merged({**config, "explore": False}, changes)
        seed = seed if config.get("evaluation_seed") is None else config["evaluation_seed"]
        config |= {"seed": seed, "batch_mode": "truncate_episodes", **ON_THE_CPU}
        config |= DataConfig.read({})
        # Each copy keeps its policy's model, with nothing of the trainer's merged into it.
        config.pop("model", None)
        mapping = (config.get("multiagent") or {}).get("policy_mapping_fn")
        if mapping is None and len(policies) > 1:  # The others have been added, and do not play.
            policies = dict([next(iter(policies.items()))])
        config["multiagent"] = {"policy_mapping_fn": mapping}
        copies = {name: PolicyCopy.of(policy) for name, policy in policies.items()}
        specs, states = (
            {n: getattr(one, key) for n, one in copies.items()} for key in ("spec", "state")
        )
        return cls(specs, states, env, config, episodes, statistics, env_task)

    def share(self, number: int, shares: int) -> "EvaluationTask":
        """Returns the part that evaluation worker `number`, from 0, plays of so many `shares`."""
        seed, index = self.config["seed"], self.config["num_workers"] + 1 + number
        own = dataclasses.replace(
            self,
            states=copy.deepcopy(self.states),  # What Ray delivers is read-only.
            env=functools.partial(_made_on_worker, self.env, index),
        )
        if self.config.get("evaluation_seed") is not None:
            return dataclasses.replace(own, part=(number, shares))
        return dataclasses.replace(
            own,
            config={**self.config, "seed": derive_seed(seed, "share", number) if number else seed},
            episodes=len(range(number, self.episodes, shares)),
        )

    def play(self, show: Show | None = None, on_step: Callable[[], Any] = bool) -> Played:
        """Plays. `show(env, episode)` is called after each reset and step of the first env.

        `on_step` is called once all is set up, and after each step of any.
        """
        # With callbacks no model is recorded, so no failed recording can restart an episode.
        hooks = Hooks(self.config.get("callbacks"))
        counter = EpisodeCounter(hooks, LONGEST_EPISODE, show, on_step)
        worker = self.worker_class(
            env_creator=self.env,
            policy_spec=self.specs,
            policy_config={**self.config, "callbacks": lambda: counter},
            rollout_fragment_length=_STEPS_AT_A_TIME,
            spaces=(None, None),
        )
        try:
            on_step()
            worker.change_league({"snapshots": self.snapshots})
            worker.set_task(self.env_task)
            if isinstance(worker.foreach_env(lambda env: env)[0], ExternalEnv):
                raise ConfigError(
                    "An ExternalEnv starts its own episodes, so it cannot be told to play some. "
                    "Start them with training_enabled=False, and add up their rewards there."
                )
            for name, spec in self.specs.items():
                _check_fits(worker.env_spaces(), spec)
                worker.get_policy(name).set_state(self.states[name])
            played, made = [], None
            for episodes in self._rounds(worker):
                counter.assign_episodes(episodes, worker.num_envs)
                if made is not worker.made_envs[0]:
                    [made] = worker.made_envs
                    _freeze_statistics(made, self.statistics)
                    skip_idle_envs(made, counter)
                while not counter.is_complete():
                    with contextlib.suppress(StopSampling):
                        worker.sample()
                played += sorted(counter.played, key=lambda episode: episode.env_index)
        finally:
            worker.stop()
        return Played(played, counter.cut_short)

    def _rounds(self, worker: RolloutWorker) -> Iterator[int]:
        """Yields how many episodes to play next.

        With `evaluation_seed`, each episode has a seeded reset. Otherwise its start would depend on
        the random numbers that the policy's earlier episodes had used up.
        """
        if self.config.get("evaluation_seed") is None:
            yield self.episodes
            return
        size, (share, shares) = worker.num_envs, self.part
        rounds = math.ceil(self.episodes / size)
        for number in range(rounds * share // shares, rounds * (share + 1) // shares):
            worker.reseed(number)
            yield min(size, self.episodes - number * size)


def _made_on_worker(creator: EnvCreator, index: int, context: EnvContext) -> Any:
    """Gives the environment an index that no other worker has, as it may choose a port by that."""
    context = copy.copy(context)
    context.worker_index = index
    return creator(context)


@contextlib.contextmanager
def state_kept(policies: Mapping[str, Policy]) -> Iterator[None]:
    """Wraps an evaluation in this process, so that training goes on as it would without one."""
    with generators_kept(policies.values()), global_worker_kept():
        yield


def evaluate_policies(
    policies: Mapping[str, Policy],
    env: Any,
    config: Config,
    episodes: int,
    seed: int | None,
    statistics: Callable[[], list[Statistics | None]],
    show: Show | None = None,
) -> dict[str, Any]:
    """Plays an `EvaluationTask` in this process, and returns a result's episode keys."""
    with state_kept(policies):
        played = EvaluationTask.of(policies, env, config, episodes, seed, statistics).play(show)
    return summarize_evaluation([played], policies) | each_episode([played])


def summarize_evaluation(shares: Sequence[Played], policy_ids: Collection[str]) -> dict[str, Any]:
    """Returns the episode keys of a result, for the episodes of these shares."""
    episodes = [episode for share in shares for episode in share.episodes]
    cut_short = sum(share.cut_short for share in shares)
    counts = {"episodes_this_iter": len(episodes), "episodes_cut_short": cut_short}
    return summarize_episodes(episodes, policy_ids) | counts


def each_episode(shares: Sequence[Played]) -> dict[str, list[Any]]:
    """Returns each episode's return and length, under the keys in `EPISODE_LISTS`."""
    episodes = [episode for share in shares for episode in share.episodes]
    lists = [float(one.reward) for one in episodes], [one.length for one in episodes]
    return dict(zip(EPISODE_LISTS, lists, strict=True))


def without_scores(latest: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the latest evaluation's keys with NaN scores, for an iteration that has none."""
    scores = {k: v for k, v in latest.items() if k not in ("training_iteration", "episodes_total")}
    return _as_nan(scores) | {"episodes_this_iter": 0, "episodes_cut_short": 0}


def _as_nan(value: Any) -> Any:
    return {k: _as_nan(part) for k, part in value.items()} if isinstance(value, dict) else math.nan


def _freeze_statistics(env: Any, of_training: Callable[[], list[Statistics | None]]) -> None:
    """Gives wrappers with running statistics those of training, and stops their updates."""
    trackers = env_statistics.trackers_in(env)
    # None is from a worker that has made no environment. Before training, that is all of them.
    each = [one for one in of_training() if one is not None] if trackers else []
    statistics = env_statistics.pooled(each)
    for tracker in trackers:
        if env_statistics.fits(tracker, statistics):
            env_statistics.write_statistics(tracker, statistics)
        elif each:
            raise ConfigError(
                f"The environment keeps running statistics in {tracker.name}, and those of "
                "training are not known, so the score would mean nothing. Evaluate a trainer that "
                "has trained with this wrapper, or give the wrapper its statistics and set its "
                "update_running_mean to False."
            )
        env_statistics.freeze(tracker)


def _check_fits(env_spaces: Mapping[str, Any], policy: PolicySpec) -> None:
    for key, theirs in env_spaces.items():
        if not fits(theirs, getattr(policy, key)):
            raise ConfigError(
                f"The environment's {key} is {theirs}, but the policy's is {getattr(policy, key)}."
            )
