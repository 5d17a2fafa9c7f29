"""Turning a checked config into the workers' arguments, before any worker starts."""

import math
from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.notices import warn_once
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, merged
from rollflow.distributions.custom import DISTRIBUTIONS
from rollflow.envs.creation import EnvContext, EnvCreator
from rollflow.envs.external import ExternalEnvs
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.envs.spaces import SpaceLayout
from rollflow.envs.vector import Envs, NativeEnvs, open_envs
from rollflow.models.custom import MODELS
from rollflow.training.logged_data import env_creator_of, places_for_workers
from rollflow.workers.opponents import check_opponents
from rollflow.workers.policy_setup import Specs, with_agents_spaces
from rollflow.workers.policy_specs import PolicyMapping, count_steps_by, read_multiagent
from rollflow.workers.sampler_factory import inspect_and_close, specs_for_one_agent

DEFAULT_NUM_ENVS = 8
# A batch exists as fragments, joined, and on the learner's device.
_COPIES_OF_A_BATCH = 3
_BYTES_OF_SMALL_COLUMNS = 80


def worker_arguments(
    config: dict[str, Any],
    specs: Specs,
    by_fragment: bool = False,
    replays: bool = False,
    on_envs: Callable[[Any], None] | None = None,
) -> dict[str, Any]:
    """Returns `RolloutWorker`'s arguments, and replaces the sizes that are `auto` in `config`.

    `on_envs` is shown the environment that is made to look at, and may change those sizes first.
    """
    creator, multiagent = env_creator_of(config), read_multiagent(config)
    mapping = PolicyMapping(multiagent["policy_mapping_fn"], specs)
    check_opponents(mapping.function, specs)
    envs, context = _open_one_env(creator, config, 1 if replays else _automatic_num_envs(config))
    if on_envs is not None:
        on_envs(envs)
    if isinstance(envs, AgentEnvs):
        seen = inspect_and_close(envs, context.seed)
        specs, agents = (
            with_agents_spaces(specs, seen, mapping, config),
            max(seen.acting_at_once, 1),
        )
    else:
        envs.close()
        specs, agents = specs_for_one_agent(specs, envs, mapping, config), 1
    _set_num_envs(config, envs, context.num_envs)
    row_bytes = max(_bytes_per_row(*spec[1:3]) for spec in specs.values())
    _set_sizes(config, envs.loses_rows, row_bytes, agents, by_fragment or replays)
    specs = {n: s._replace(config=resolve_names(s.config or {})) for n, s in specs.items()}
    return {
        "env_creator": creator,
        "policy_spec": specs,
        "policy_mapping_fn": mapping.function,
        "policy_config": resolve_names(config) | places_for_workers(config),
        "rollout_fragment_length": config["rollout_fragment_length"],
        "num_envs": config["num_envs_per_worker"],
        "spaces": (None, None),
    }


def resolve_names(config: Config) -> dict[str, Any]:
    """Replaces registered names with their classes, since a worker has no registrations."""
    config = merged(config, {})
    model = config.get("model")
    for key, registry in (("custom_model", MODELS), ("custom_action_dist", DISTRIBUTIONS)):
        if isinstance(model, dict) and model.get(key) is not None:
            model[key] = registry.resolve(model[key])
    return config


def _open_one_env(
    creator: EnvCreator, config: Config, automatic: int
) -> tuple[Envs | AgentEnvs, EnvContext]:
    wanted = config["num_envs_per_worker"]
    count = automatic if wanted == "auto" else wanted
    context = EnvContext(config["env_config"], 0, 0, count, derive_seed(config["seed"], "look"))
    return open_envs(creator, context, only_first=True), context


def _set_num_envs(config: dict[str, Any], envs: Envs | AgentEnvs, count: int) -> None:
    if isinstance(envs, ExternalEnvs):
        if config["num_envs_per_worker"] not in ("auto", 1) or config["evaluation_interval"]:
            raise ConfigError(
                "An ExternalEnv starts its own episodes, as many at once as it likes, so leave out "
                "'num_envs_per_worker' and 'evaluation_interval'."
            )
        count = 1
    elif isinstance(envs, NativeEnvs):
        if (wanted := config["num_envs_per_worker"]) not in ("auto", envs.num_envs):
            raise ConfigError(
                f"'num_envs_per_worker' is {wanted}, but the vector environment has "
                f"{envs.num_envs}. Leave the key out, or make env_config.num_envs of them."
            )
        count = envs.num_envs
    config["num_envs_per_worker"] = count


def _bytes_per_row(observation_space: Any, action_space: Any) -> int:
    obs, actions = SpaceLayout(observation_space), SpaceLayout(action_space, "actions")
    return obs.bytes_per_row() + 3 * actions.bytes_per_row() + _BYTES_OF_SMALL_COLUMNS


def _automatic_num_envs(config: Config) -> int:
    """Returns the default number of environments, or fewer if a round would overfill a batch."""
    length = config["rollout_fragment_length"]
    per_env = (1 if length == "auto" else length) * max(config["num_workers"], 1)
    return max(1, min(DEFAULT_NUM_ENVS, config["train_batch_size"] // per_env))


def _set_sizes(
    config: dict[str, Any], spends_rows: bool, row_bytes: int, agents: int, by_fragment: bool
) -> None:
    """Sets an `auto` fragment length and checks the batch's size. `agents` act in each step."""
    per_step = agents if count_steps_by(config) == "agent_steps" else 1
    batch_steps = math.ceil(config["train_batch_size"] / per_step)
    all_envs = config["num_envs_per_worker"] * max(config["num_workers"], 1)
    if config["rollout_fragment_length"] == "auto":
        # A round that fell just short would be joined to a second, and double the batch.
        steps = batch_steps * (1.25 if spends_rows else 1)
        config["rollout_fragment_length"] = math.ceil(steps / all_envs)
    a_round = all_envs * config["rollout_fragment_length"]
    rows = a_round * math.ceil(batch_steps / a_round)
    key = "rollout_fragment_length" if rows > 2 * batch_steps else "train_batch_size"
    check_fits_in_memory(
        _COPIES_OF_A_BATCH * rows * agents * row_bytes,
        f"A batch of {rows:,} steps",
        lambda share: f"Lower {key!r} to {int(share * config[key]):,} or less.",
    )
    has_rounds = not by_fragment and "max_requests_in_flight_per_worker" not in config
    if has_rounds and rows > 1.3 * batch_steps:
        warn_once(
            f"Batches will have {rows:,} steps, not {batch_steps:,}, because a "
            f"round of fragments has {a_round:,}. Change 'rollout_fragment_length'."
        )
