"""From a checked config to running workers. Whatever can be refused is, before any starts."""

import math
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.notices import say_once
from rollflow.core.seeding import derive_seed
from rollflow.envs.creation import EnvContext, EnvCreator, env_creator_for
from rollflow.envs.vector import Envs, NativeEnvs, open_envs
from rollflow.policies import Policy
from rollflow.policies.backend import MODELS
from rollflow.policies.distributions import DISTRIBUTIONS

DEFAULT_NUM_ENVS = 8
# A batch exists as fragments, joined, and on the learner's device.
_COPIES_OF_A_BATCH = 3
_BYTES_OF_SMALL_COLUMNS = 80


def worker_arguments(
    config: dict[str, Any], policy_class: type[Policy], by_fragment: bool = False
) -> dict[str, Any]:
    """`RolloutWorker`'s arguments. Replaces the sizes that are `auto` in `config` as well."""
    creator = env_creator_for(config["env"])
    envs = _look_at_env(creator, config)
    _settle_sizes(config, envs, by_fragment)
    model = dict(config["model"])
    # Looked up here, since a worker has none of this process's registrations.
    for key, registry in (("custom_model", MODELS), ("custom_action_dist", DISTRIBUTIONS)):
        if model[key] is not None:
            model[key] = registry.resolve(model[key])
    return {
        "env_creator": creator,
        "policy_spec": policy_class,
        "policy_config": {**config, "model": model},
        "rollout_fragment_length": config["rollout_fragment_length"],
        "num_envs": config["num_envs_per_worker"],
        "spaces": (envs.observations.space, envs.actions.space),
    }


def _look_at_env(creator: EnvCreator, config: dict[str, Any]) -> Envs:
    """Makes one environment and closes it again, to learn its spaces."""
    wanted = config["num_envs_per_worker"]
    count = _automatic_num_envs(config) if wanted == "auto" else wanted
    context = EnvContext(config["env_config"], 0, 0, count, derive_seed(config["seed"], "look"))
    envs = open_envs(creator, context, only_first=True)
    envs.close()
    if isinstance(envs, NativeEnvs):
        if wanted not in ("auto", envs.num_envs):
            raise ConfigError(
                f"'num_envs_per_worker' is {wanted}, but the vector environment has "
                f"{envs.num_envs}. Leave the key out, or make env_config.num_envs of them."
            )
        count = envs.num_envs
    config["num_envs_per_worker"] = count
    return envs


def _automatic_num_envs(config: dict[str, Any]) -> int:
    """No more than let one round of fragments fit into a batch."""
    length = config["rollout_fragment_length"]
    per_env = (1 if length == "auto" else length) * max(config["num_workers"], 1)
    return max(1, min(DEFAULT_NUM_ENVS, config["train_batch_size"] // per_env))


def _settle_sizes(config: dict[str, Any], envs: Envs, by_fragment: bool) -> None:
    all_envs = config["num_envs_per_worker"] * max(config["num_workers"], 1)
    if config["rollout_fragment_length"] == "auto":
        # A round that fell just short would be joined to a second, and double the batch.
        steps = config["train_batch_size"] * (1.25 if envs.spends_rows_on_resets else 1)
        config["rollout_fragment_length"] = math.ceil(steps / all_envs)
    a_round = all_envs * config["rollout_fragment_length"]
    rows = a_round * math.ceil(config["train_batch_size"] / a_round)
    row_bytes = envs.observations.bytes_per_row() + 3 * envs.actions.bytes_per_row()
    key = "rollout_fragment_length" if rows > 2 * config["train_batch_size"] else "train_batch_size"
    check_fits_in_memory(
        _COPIES_OF_A_BATCH * rows * (row_bytes + _BYTES_OF_SMALL_COLUMNS),
        f"A batch of {rows:,} steps",
        lambda share: f"Lower {key!r} to {int(share * config[key]):,} or less.",
    )
    if not by_fragment and rows > 1.3 * config["train_batch_size"]:
        say_once(
            f"Batches will have {rows:,} steps, not {config['train_batch_size']:,}, because a "
            f"round of fragments has {a_round:,}. Change 'rollout_fragment_length'."
        )
