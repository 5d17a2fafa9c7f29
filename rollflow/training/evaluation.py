"""Measuring a policy on episodes of its own, with no effect on training."""

import copy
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
from rollflow.workers import EpisodeSummary, RolloutWorker
from rollflow.workers.config import SamplingConfig
from rollflow.workers.global_worker import global_worker_kept

# Atari's customary limit. A greedy policy can loop for ever where there is no time limit.
LONGEST_EPISODE = 108_000
_STEPS_AT_A_TIME = 32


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


def evaluate_policy(
    policy: Policy, env: Any, config: Config, episodes: int, seed: int | None
) -> dict[str, Any]:
    """The episode keys of a result. A copy of the policy plays, in an environment made for it."""
    episodes = check_count("The number of episodes", episodes)
    config = merged({**config, "explore": False}, config.get("evaluation_config", {}))
    config |= {"seed": seed, "batch_mode": "truncate_episodes", "model": policy.config["model"]}
    config |= ON_THE_CPU
    with generators_kept([policy]), global_worker_kept():
        worker = RolloutWorker(
            env_creator=env,
            policy_spec=type(policy),
            policy_config=config,
            rollout_fragment_length=_STEPS_AT_A_TIME,
        )
        try:
            player = worker.get_policy()
            for key in ("observation_space", "action_space"):
                if (theirs := getattr(player, key)).shape != getattr(policy, key).shape:
                    raise ConfigError(
                        f"The environment's {key} is {theirs}, "
                        f"but the policy's is {getattr(policy, key)}."
                    )
            with policy.lock:
                player.set_state(copy.deepcopy(for_acting(policy.get_state())))
            played = _play(worker, episodes)
        finally:
            worker.stop()
    return summarize_episodes(played) | {"episodes_this_iter": len(played)}


def _play(worker: RolloutWorker, episodes: int) -> list[EpisodeSummary]:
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
