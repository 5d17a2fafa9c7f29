"""A trainer's part in `input` and `output`: checks before it starts, and estimates in results."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import gymnasium

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.envs.creation import EnvCreator, env_creator_for
from rollflow.envs.spaces import as_gymnasium_space
from rollflow.offline import estimate_return, minari_format
from rollflow.offline.config import SAMPLER, shares_of
from rollflow.offline.fitting import UnknownUnits, in_spaces
from rollflow.offline.logged_input import policy_for
from rollflow.offline.output import Output
from rollflow.offline.reading import Dataset, located

_SPACES = ("observation_space", "action_space")


def _datasets(config: Config) -> list[Any]:
    return [source for source, _ in shares_of(config["input"]) if source != SAMPLER]


class _NoEnv(gymnasium.Env):
    """Has the spaces of a run that has logged data and no environment."""

    def __init__(self, spaces: Any, context: Any) -> None:
        self.observation_space, self.action_space = map(as_gymnasium_space, spaces)

    def reset(self, **_: Any) -> Any:
        raise ConfigError("This run has no environment to play in. Set 'env'.")


def env_creator_of(config: Config) -> EnvCreator:
    """Returns the creator of the config's `env` or, with logged data alone, of a stand-in."""
    given = [config[key] for key in _SPACES]
    if config["env"] is not None or not (datasets := _datasets(config)):
        if given != [None, None]:
            raise ConfigError(f"{' and '.join(map(repr, _SPACES))} are for a run without 'env'.")
        return env_creator_for(config["env"])
    if config["evaluation_interval"] or len(datasets) < len(shares_of(config["input"])):
        raise ConfigError("Evaluation and sampling need an environment. Set 'env'.")
    found = Dataset(datasets[0]).spaces or (None, None)
    spaces = [own if own is not None else theirs for own, theirs in zip(given, found, strict=True)]
    if None in spaces:
        raise ConfigError(
            f"JSON has no spaces, so set 'env', or {' and '.join(map(repr, _SPACES))}."
        )
    return functools.partial(_NoEnv, spaces)


def places_for_workers(config: Config) -> dict[str, Any]:
    """Returns `input` and `output` with paths that do not depend on a process's folder."""

    def place(source: Any) -> Any:
        return source if source in (SAMPLER, None) else located(source)

    given = config["input"]
    sources = (
        {place(key): x for key, x in given.items()} if isinstance(given, dict) else place(given)
    )
    return {"input": sources, "output": place(config["output"])}


def check_data(config: Config, policies: Any) -> None:
    """Refuses input whose first episode does not fit, and output that cannot be written."""
    for source in _datasets(config):
        dataset = Dataset(source, config["input_skip_damaged"])
        first = next(dataset.once())
        try:
            in_spaces(
                policies[policy_for(first, policies)], first, config["actions_in_input_normalized"]
            )
        except UnknownUnits:
            raise
        except ValueError as error:
            dataset.on_damage(first.origin, error)
    if config["input_evaluation"]:
        estimates({**config, "input_evaluation_episodes": 1}, policies)
    if config["output"]:
        Output(config["output"], policies, 0, 1)
        path = Path(located(config["output"]).removeprefix(minari_format.PREFIX))
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise ConfigError(
                f"Cannot write to {path}: {existing} is no folder that can be written."
            )


def estimates(config: Config, policies: Any) -> dict[str, Any]:
    """Returns a result's `off_policy_estimator`, with RLlib's names."""
    if len(policies) > 1:
        raise ConfigError("'input_evaluation' estimates the return of a run's only policy.")
    [policy], keys = policies.values(), ("actions_in_input_normalized", "input_skip_damaged")
    sources = [x for one in _datasets(config) for x in (one if isinstance(one, list) else [one])]
    count, settings = config["input_evaluation_episodes"], {key: config[key] for key in keys}
    found = estimate_return(policy, sources, count, **settings)
    return {
        name: {
            "V_prev": found["logged"],
            f"V_step_{name.upper()}": found[name],
            "V_gain_est": found[name] / found["logged"] if found["logged"] else math.nan,
            "effective_episodes": found["effective_episodes"],
        }
        for name in config["input_evaluation"]
    }
