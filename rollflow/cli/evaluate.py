"""`rollflow evaluate`."""

import json
from pathlib import Path
from typing import Any

from rollflow.cli.progress import notices_shown, say
from rollflow.cli.results import as_json_data
from rollflow.cli.video import recording, settings_for_drawing
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import warn_once
from rollflow.core.trust import Trust, Unloadable, imports_limited_to
from rollflow.envs.creation import env_creator_for
from rollflow.training.checkpoints.files import CheckpointFiles, read_checkpoint
from rollflow.training.checkpoints.policies import SavedPolicies
from rollflow.training.checkpoints.settings import SavedSettings
from rollflow.training.evaluation import evaluate_policies


def evaluate_checkpoint(
    folder: str,
    trust: Trust,
    *,
    episodes: int | None,
    env: str | None,
    explore: bool,
    seed: int | None,
    framework: str | None,
    mapping: str | None,
    video: Path | None,
) -> None:
    """Prints the episode keys of a result, as one line of JSON."""
    seed = None if seed is None else check_count("--seed", seed, least=0)
    trust = trust.with_config([env, mapping])
    if env is not None:
        env_creator_for(env)  # What the user names is imported, and is then the program's own.

    def read(files: CheckpointFiles) -> tuple[dict[str, Any], dict[str, Any], Any]:
        saved, settings = SavedPolicies(files), SavedSettings(files)
        changes = {} if framework is None else {"framework": framework}
        policies = {name: saved.load(name, None, changes) for name in saved.entries}
        config = {**next(iter(policies.values())).config, **_run_config(settings, env)}
        if mapping or settings.has("multiagent"):
            needed = mapping or (_saved_mapping(settings) if len(policies) > 1 else None)
            config["multiagent"] = {"policy_mapping_fn": needed}
        return policies, config, settings.env_statistics

    def play(policies: dict[str, Any], config: dict[str, Any], statistics: Any) -> dict[str, Any]:
        if video is not None:
            config["env_config"] = {**config["env_config"], **settings_for_drawing(config["env"])}
        if explore:
            config["evaluation_config"] = {**config["evaluation_config"], "explore": True}
        count = config.get("evaluation_duration", 10) if episodes is None else episodes
        with recording(video) as show:
            return evaluate_policies(
                policies, config["env"], config, count, seed, lambda: statistics, show
            )

    with notices_shown():
        loaded = read_checkpoint(folder, trust, read)
        with imports_limited_to(trust, folder):
            measured = play(*loaded)
    say(json.dumps(as_json_data(measured)))


def _run_config(settings: SavedSettings, env: str | None) -> dict[str, Any]:
    try:
        config = {"env": env or settings.get("env"), "env_config": settings.get("env_config") or {}}
    except Unloadable as reason:
        raise ConfigError(
            f"The checkpoint's environment cannot be made from here: {reason}. Name one with --env."
        ) from reason
    if config["env"] is None:
        raise ConfigError("An export does not say what its environment was. Name one with --env.")
    config["evaluation_config"] = settings.get("evaluation_config") or {}
    try:
        config["callbacks"] = settings.get("callbacks")
    except Unloadable as reason:
        config["callbacks"] = None
        warn_once(f"There will be no custom metrics, since the callbacks are missing: {reason}.")
    return config


def _saved_mapping(settings: SavedSettings) -> Any:
    try:
        return settings.get("multiagent", "policy_mapping_fn")
    except Unloadable as reason:
        raise ConfigError(
            f"The checkpoint's policy_mapping_fn cannot be imported from here: {reason}. "
            "Name one with --policy-mapping-fn module:function."
        ) from reason
