"""RLlib 1.x's experiment files, as its `tuned_examples` has them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollflow.cli.documents import read_document
from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.settings import Config, merged
from rollflow.results.files import flattened
from rollflow.rllib.trainers import get_trainer_class

OF_TUNE = """
    stop num_samples local_dir checkpoint_freq checkpoint_at_end keep_checkpoints_num
    checkpoint_score_attr max_failures restore export_formats
""".split()
_KEYS = "run", "env", "config", *OF_TUNE


def read_experiments(file: Path) -> dict[str, dict[str, Any]]:
    """Returns a file's entries by name, not yet checked."""
    document = read_document(file)
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{file} must hold experiments by name, not {describe(document)}.")
    return {str(name): entry for name, entry in document.items()}


def as_tune_arguments(name: str, entry: Any, changes: Config) -> dict[str, Any]:
    """Returns an entry as the keywords of `tune.run`, with `changes` laid over its config."""
    if not isinstance(entry, dict) or not isinstance(entry.get("run"), str):
        raise ConfigError(f"The experiment {name!r} must be a dictionary with 'run' and 'env'.")
    for key in entry.keys() - _KEYS:
        raise ConfigError(f"Unknown key {key!r} in the experiment {name!r}. {suggest(key, _KEYS)}")
    for key in ("config", "stop"):
        if not isinstance(entry.get(key), dict | None):
            raise ConfigError(
                f"{key!r} in {name!r} must be a dictionary, not {describe(entry[key])}."
            )
    config = merged({"env": entry.get("env")}, merged(entry.get("config") or {}, changes))
    arguments = {key: entry[key] for key in OF_TUNE if entry.get(key) is not None}
    arguments |= {"stop": flattened(entry["stop"])} if entry.get("stop") else {}
    trainer = get_trainer_class(entry["run"])
    return arguments | {"run_or_experiment": trainer, "name": name, "config": config}


def variants(value: Any) -> Iterator[Any]:
    """Yields copies of a config in which each value of each `grid_search` stands at least once."""
    if not isinstance(value, dict):
        yield value
    elif value.keys() == {"grid_search"}:
        if not (isinstance(value["grid_search"], list) and value["grid_search"]):
            raise ConfigError(f"'grid_search' needs a list, not {describe(value['grid_search'])}.")
        for one in value["grid_search"]:
            yield from variants(one)
    else:
        each = {key: list(variants(part)) for key, part in value.items()}
        for number in range(max(map(len, each.values()), default=1)):
            yield {key: values[min(number, len(values) - 1)] for key, values in each.items()}


def check_experiment(arguments: Config) -> None:
    """Raises `ConfigError` if a trial of these `tune.run` arguments would be refused."""
    for config in variants(arguments["config"]):
        arguments["run_or_experiment"].check_names(config)
