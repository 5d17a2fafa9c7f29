"""`rollflow evaluate`."""

import json
from pathlib import Path
from typing import Any

from rollflow.cli.progress import notices_shown, say
from rollflow.cli.results import as_json_data
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import say_once
from rollflow.training.checkpoints.descriptions import value_from
from rollflow.training.checkpoints.files import CheckpointFiles
from rollflow.training.checkpoints.policies import load_policy
from rollflow.training.evaluation import evaluate_policy


def evaluate_checkpoint(
    folder: Path,
    episodes: int | None,
    env: str | None,
    explore: bool,
    seed: int | None,
    framework: str | None,
) -> None:
    """Prints the episode keys of a result, as one line of JSON."""
    saved = CheckpointFiles(folder).manifest["config"]
    policy = load_policy(folder, framework=framework)
    config: dict[str, Any] = dict(policy.config)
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
    if explore:
        config["evaluation_config"] = {**config["evaluation_config"], "explore": True}
    episodes = config["evaluation_duration"] if episodes is None else episodes
    seed = None if seed is None else check_count("--seed", seed, least=0)
    with notices_shown():
        say(
            json.dumps(as_json_data(evaluate_policy(policy, config["env"], config, episodes, seed)))
        )
