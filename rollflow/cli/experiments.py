"""An experiment: which trainer to run, with what config, until when."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollflow.cli.documents import parse_yaml, read_document
from rollflow.cli.results import flattened
from rollflow.core.errors import ConfigError, check_count, describe, suggest
from rollflow.core.imports import import_object
from rollflow.core.settings import merged

if TYPE_CHECKING:
    from rollflow.training import Trainer

_KEYS = ("run", "env", "stop", "config", "checkpoint_freq", "checkpoint_at_end")


class Experiment(NamedTuple):
    """One entry of an experiment file. Its `env` is in its `config`."""

    name: str
    run: str
    config: dict[str, Any]
    stop: dict[str, Any]
    checkpoint_freq: int = 0

    def as_document(self) -> dict[str, Any]:
        """Returns the data of a file that holds just this experiment."""
        return {self.name: {key: value for key, value in self._asdict().items() if key != "name"}}


def read_experiments(
    file: Path | None,
    run: str | None,
    env: str | None,
    config: str | None,
    stop: str | None,
    checkpoint_freq: int | None = None,
) -> list[Experiment]:
    """Returns a file's experiments with the flags laid over each, or the one of the flags alone."""
    flags: dict[str, Any] = {"run": run, "env": env, "checkpoint_freq": checkpoint_freq}
    for key, text in (("config", config), ("stop", stop)):
        if text is not None:
            flags[key] = parse_yaml(text, f"--{key}")
    overrides = _checked({k: v for k, v in flags.items() if v is not None}, "the flags")
    entries = {None: {}} if file is None else _entries(file)
    # `stop` is replaced whole, or a goal that has been met could never be dropped.
    replaced = {key: overrides[key] for key in overrides.keys() & {"stop"}}
    return [_experiment(name, merged(e, overrides) | replaced) for name, e in entries.items()]


def _entries(file: Path) -> dict[Any, dict[str, Any]]:
    document = read_document(file)
    if not isinstance(document, dict) or not document:
        raise ConfigError(
            f"{file} must hold experiments, as `name: {{run: ..., env: ..., stop: ..., "
            f"config: ...}}`, but it holds {describe(document)}."
        )
    if any(isinstance(document.get(key), str) for key in ("run", "env")):
        document = {file.stem: document}
    return {str(name): _checked(entry, f"experiment {name!r}") for name, entry in document.items()}


def _checked(entry: Any, where: str) -> dict[str, Any]:
    """Returns the checked entry, with its `env` moved into its `config`."""
    if not isinstance(entry, dict):
        raise ConfigError(
            f"{where} must be a dictionary with 'run' and 'env', not {describe(entry)}."
        )
    for key, value in entry.items():
        if key not in _KEYS:
            raise ConfigError(f"Unknown key {key!r} in {where}. {suggest(key, _KEYS)}")
        if key in ("config", "stop") and not isinstance(value, dict | None):
            raise ConfigError(f"{key!r} in {where} must be a dictionary, not {describe(value)}.")
    entry = {key: value for key, value in entry.items() if value is not None}
    config = dict(entry.get("config", {}))
    if "env" in entry:
        env = entry.pop("env")
        if config.setdefault("env", env) != env:
            raise ConfigError(f"'env' is both {env!r} and {config['env']!r} in {where}.")
    for key in flattened(config):
        if key.endswith("/grid_search"):
            raise ConfigError(f"{key!r} in {where} is a sweep. Run those with tune.run.")
    return {**entry, "config": config}


def _experiment(name: str | None, entry: dict[str, Any]) -> Experiment:
    if not isinstance(run := entry.get("run"), str):
        raise ConfigError("No algorithm is given. Set 'run', for example with --run PPO.")
    config = entry["config"]
    if entry.get("checkpoint_at_end", True) is not True:
        raise ConfigError("'checkpoint_at_end' can only be true: a run is always saved at its end.")
    every = check_count("'checkpoint_freq'", entry.get("checkpoint_freq", 0), least=0)
    name = name or f"{run}-{config.get('env') or 'logged'}"
    return Experiment(name, run, config, entry.get("stop", {}), every)


def trainer_class(run: str) -> "type[Trainer]":
    """Returns the trainer that a stock algorithm's name, or `module:Trainer`, stands for."""
    from rollflow import algorithms
    from rollflow.training import Trainer

    if ":" in run:
        found = import_object(run)
        if not (isinstance(found, type) and issubclass(found, Trainer)):
            raise ConfigError(f"{run!r} must be a Trainer class, not {describe(found)}.")
        return found
    names = [n.removesuffix("Trainer") for n in algorithms.__all__ if n.endswith("Trainer")]
    for name in names:
        if name.lower() == run.strip().lower():
            return getattr(algorithms, f"{name}Trainer")
    raise ConfigError(f"Unknown algorithm {run!r}. {suggest(run, names)}")
