"""`rollflow evaluate`."""

import json
from pathlib import Path
from typing import Any

from rollflow.cli.progress import notices_shown, say
from rollflow.cli.results import as_json_data
from rollflow.cli.video import recording, settings_for_drawing
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import say_once
from rollflow.training.checkpoints.descriptions import value_from
from rollflow.training.checkpoints.files import CheckpointFiles
from rollflow.training.checkpoints.policies import load_policy
from rollflow.training.checkpoints.wrappers import saved_statistics
from rollflow.training.evaluation import evaluate_policies


def evaluate_checkpoint(
    folder: Path,
    episodes: int | None,
    env: str | None,
    explore: bool,
    seed: int | None,
    framework: str | None,
    mapping: str | None = None,
    video: Path | None = None,
) -> None:
    """Prints the episode keys of a result, as one line of JSON."""
    files = CheckpointFiles(folder)
    manifest = files.manifest
    saved = manifest["config"]
    policies = {n: load_policy(folder, n, framework=framework) for n in manifest["policies"]}
    config: dict[str, Any] = dict(next(iter(policies.values())).config)
    if mapping or saved.get("multiagent"):
        needed = mapping or (_saved_mapping(saved) if len(policies) > 1 else None)
        config["multiagent"] = {"policy_mapping_fn": needed}
    try:
        config["env"] = env or value_from(saved["env"])
        config["env_config"] = value_from(saved["env_config"])
    except ConfigError as error:
        raise ConfigError(
            f"The checkpoint's environment cannot be made from here. {error} Name one with --env."
        ) from error
    try:
        config["callbacks"] = value_from(saved["callbacks"])
    except ConfigError as error:
        say_once(f"There will be no custom metrics, since the callbacks are missing. {error}")
    if video is not None:
        config["env_config"] = {**config["env_config"], **settings_for_drawing(config["env"])}
    if explore:
        config["evaluation_config"] = {**config["evaluation_config"], "explore": True}
    episodes = config["evaluation_duration"] if episodes is None else episodes
    seed = None if seed is None else check_count("--seed", seed, least=0)
    with notices_shown(), recording(video) as show:
        measured = evaluate_policies(
            policies, config["env"], config, episodes, seed, lambda: saved_statistics(files), show
        )
    say(json.dumps(as_json_data(measured)))


def _saved_mapping(saved: dict[str, Any]) -> Any:
    try:
        return value_from(saved["multiagent"]["policy_mapping_fn"])
    except ConfigError as error:
        raise ConfigError(
            f"The checkpoint's policy_mapping_fn cannot be imported from here. {error} "
            "Name one with --policy-mapping-fn module:function."
        ) from error
