"""Measuring a policy on episodes of its own, with no effect on training."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field, field_validator

from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import say_once
from rollflow.core.settings import Config, Count, CountOrZero, Section, merged
from rollflow.execution.metric_ops import summarize_episodes
from rollflow.policies import Policy
from rollflow.policies.placement import ON_THE_CPU
from rollflow.policies.policy import for_acting
from rollflow.policies.randomness import generators_kept
from rollflow.workers import PolicySpec, RolloutWorker
from rollflow.workers.callbacks import Hooks
from rollflow.workers.config import SamplingConfig
from rollflow.workers.episodes import Summary
from rollflow.workers.global_worker import global_worker_kept
from rollflow.workers.policy_setup import WORKER_WIDE_KEYS, is_lone_default

# Atari's customary limit. A greedy policy can loop for ever where there is no time limit.
LONGEST_EPISODE = 108_000
_STEPS_AT_A_TIME = 32

Show = Callable[[Any, Any], None]


class EvaluationConfig(Section):
    evaluation_interval: CountOrZero | None = None
    """Evaluates after every this many iterations."""
    evaluation_duration: Count = 10
    """Episodes per evaluation."""
    evaluation_config: dict[str, Any] = Field(default_factory=dict)
    """Changes to `env_config` for evaluation, and `explore`, which is false there."""

    @field_validator("evaluation_config")
    @classmethod
    def _only_what_can_differ(cls, changes: dict[str, Any]) -> dict[str, Any]:
        if not changes.keys() <= {"env_config", "explore"}:
            raise ValueError("should hold only 'env_config' and 'explore'")
        SamplingConfig.read(changes, "evaluation_config.")
        return changes


def evaluate_policies(
    policies: Mapping[str, Policy],
    env: Any,
    config: Config,
    episodes: int,
    seed: int | None,
    show: Show | None = None,
) -> dict[str, Any]:
    """The episode keys of a result. Copies of the policies play, in an environment made for it.

    `show(env, episode)` is called after each reset and step of those that the first one plays.
    """
    episodes = check_count("The number of episodes", episodes)
    config = merged({**config, "explore": False}, config.get("evaluation_config", {}))
    config |= {"seed": seed, "batch_mode": "truncate_episodes", **ON_THE_CPU}
    has_specs = bool(config.get("multiagent")) or not is_lone_default(policies)
    if show is not None:
        config["callbacks"] = _showing(Hooks(config.get("callbacks")), show, episodes)
    # Each player's model is its policy's, with nothing of the trainer's merged into it.
    config.pop("model", None)
    with generators_kept(policies.values()), global_worker_kept():
        worker = RolloutWorker(
            env_creator=env,
            policy_spec={n: _spec_of(p, has_specs) for n, p in policies.items()},
            policy_config=config,
            rollout_fragment_length=_STEPS_AT_A_TIME,
        )
        try:
            for name, policy in policies.items():
                _copy_into(worker.get_policy(name), policy)
            played = _play(worker, episodes)
        finally:
            worker.stop()
    return summarize_episodes(played, policies) | {"episodes_this_iter": len(played)}


def _showing(users: Hooks, show: Show, episodes: int) -> Callable[[], Any]:
    """The user's callbacks, with `show` after those of resets and steps."""
    begun = 0

    def stepped(hook: Any, is_reset: bool, **given: Any) -> None:
        nonlocal begun
        if hook is not None:
            hook(**given)
        if given["env_index"] == 0:
            begun += is_reset
            if begun <= math.ceil(episodes / given["worker"].num_envs):
                show(given["env"], given["episode"])

    def with_show() -> Any:
        own = vars(users.instance)
        own["on_episode_start"] = lambda **given: stepped(users.episode_start, True, **given)
        own["on_episode_step"] = lambda **given: stepped(users.episode_step, False, **given)
        return users.instance

    return with_show


def _spec_of(policy: Policy, with_spaces: bool) -> PolicySpec:
    shared = (*WORKER_WIDE_KEYS, *ON_THE_CPU, "seed", "explore", "worker_index", "multiagent")
    own = {key: value for key, value in policy.config.items() if key not in shared}
    if with_spaces:
        return PolicySpec(type(policy), policy.observation_space, policy.action_space, own)
    return PolicySpec(type(policy), config=own)


def _copy_into(player: Policy, policy: Policy) -> None:
    for key in ("observation_space", "action_space"):
        if (theirs := getattr(player, key)).shape != getattr(policy, key).shape:
            raise ConfigError(
                f"The environment's {key} is {theirs}, but the policy's is {getattr(policy, key)}."
            )
    with policy.lock:
        player.set_state(copy.deepcopy(for_acting(policy.get_state())))


def _play(worker: RolloutWorker, episodes: int) -> list[Summary]:
    """Each environment plays a fixed share. Taking the first to end would favour short episodes."""
    wanted = [len(range(index, episodes, worker.num_envs)) for index in range(worker.num_envs)]
    played, idle_steps = [], 0
    while any(wanted):
        worker.sample()
        idle_steps += _STEPS_AT_A_TIME
        for episode in worker.take_episodes().latest:
            if wanted[episode.env_index]:
                wanted[episode.env_index] -= 1
                played.append(episode)
                idle_steps = 0
        if idle_steps > LONGEST_EPISODE:
            say_once(
                f"An evaluation episode did not end in {LONGEST_EPISODE:,} steps, so evaluation "
                "stopped short. Give the environment a time limit."
            )
            break
    return played
