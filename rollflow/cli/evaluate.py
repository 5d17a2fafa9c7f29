"""`rollflow evaluate`."""

import json
from pathlib import Path
from typing import Any

from rollflow.cli.progress import say
from rollflow.cli.video import recording, settings_for_drawing
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import warn_once
from rollflow.core.trust import Trust, Unloadable, imports_limited_to
from rollflow.envs.creation import env_creator_for
from rollflow.results.files import as_json_data
from rollflow.training.checkpoints.encoding import Decoder
from rollflow.training.checkpoints.files import CheckpointFiles, read_checkpoint
from rollflow.training.checkpoints.policies import read_policy
from rollflow.training.evaluation import evaluate_policies


def evaluate_checkpoint(
    folder: str,
    trust: Trust,
    episodes: int | None,
    env: str | None,
    explore: bool,
    seed: int | None,
    framework: str | None,
    mapping: str | None,
    video: Path | None,
) -> None:
    """Plays episodes with a checkpoint's policies, and prints their statistics as JSON."""
    seed = None if seed is None else check_count("--seed", seed, least=0)
    trust = trust.with_config([env, mapping])
    if env is not None:
        env_creator_for(env)  # What the user names is imported, and is then the program's own.

    def read(files: CheckpointFiles) -> tuple[dict[str, Any], dict[str, Any], Any]:
        changes = {} if framework is None else {"framework": framework}
        ids, part = list(files.manifest["policies"]), files.part("config")
        policies = {name: read_policy(files, name, None, changes) for name in ids}
        config = {**policies[ids[0]].config, **_run_config(part, env)}
        config["evaluation_seed"] = config.get("evaluation_seed") if seed is None else seed
        if mapping or part.data["config"].get("multiagent"):
            needed = mapping or (_saved_mapping(part) if len(ids) > 1 else None)
            config["multiagent"] = {"policy_mapping_fn": needed}
        return policies, config, part.get("env_statistics")

    policies, config, statistics = read_checkpoint(folder, trust, read)
    if explore:
        config["evaluation_config"]["explore"] = True
    count = config.get("evaluation_duration", 10) if episodes is None else episodes
    with imports_limited_to(trust, folder), recording(video) as show:
        if video is not None:
            config["env_config"] |= settings_for_drawing(config["env"])
        measured = evaluate_policies(
            policies, config["env"], config, count, seed, lambda: statistics, show
        )
    say(json.dumps(as_json_data(measured)))


def _run_config(part: Decoder, env: str | None) -> dict[str, Any]:
    """Returns the keys of the saved run that an evaluation needs, and that policies lack."""
    try:
        env, env_config = env or part.get("config", "env"), part.get("config", "env_config")
    except Unloadable as reason:
        raise ConfigError(
            f"The checkpoint's environment cannot be made from here: {reason}. Name one with --env."
        ) from reason
    if env is None:
        raise ConfigError("This policy was saved without an environment. Name one with --env.")
    config = {"env": env, "env_config": env_config or {}, "callbacks": None}
    config["evaluation_config"] = part.get("config", "evaluation_config") or {}
    try:
        config["callbacks"] = part.get("config", "callbacks")
    except Unloadable as reason:
        warn_once(f"There will be no custom metrics, since the callbacks are missing: {reason}.")
    return config


def _saved_mapping(part: Decoder) -> Any:
    try:
        return part.get("config", "multiagent", "policy_mapping_fn")
    except Unloadable as reason:
        raise ConfigError(
            f"The checkpoint's policy_mapping_fn cannot be imported from here: {reason}. "
            "Name one with --policy-mapping-fn module:function."
        ) from reason
