"""An experiment: which trainer to run, with what config, until when."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollflow.cli import grids
from rollflow.cli.documents import parse_yaml, read_document
from rollflow.core.errors import ConfigError, brief, check_count, describe, suggest
from rollflow.core.imports import import_object
from rollflow.core.settings import merged

if TYPE_CHECKING:
    from rollflow.training import Trainer

KEPT_KEYS = ("best_by", "best_mode", "keep_best", "keep_last")
"""The arguments of `KeptCheckpoints`."""
_KEYS = ["run", "env", "stop", "config", "seeds", "track", "checkpoint_freq", "checkpoint_at_end"]
_KEYS += KEPT_KEYS
_SWEEP = "sweep"
_MOST_LEVELS = 16


class Experiment(NamedTuple):
    """One entry of an experiment file. Its `env` and its `seeds` are in its `config`."""

    name: str
    run: Any
    """An algorithm's name, or in a sweep perhaps a grid of them."""
    config: dict[str, Any]
    stop: dict[str, Any]
    checkpoint_freq: int = 0
    track: Sequence[str] = ()
    kept: Mapping[str, Any] = {}
    """Those of the `KEPT_KEYS` that are given."""

    def as_document(self) -> dict[str, Any]:
        """Returns the data of a file that holds just this experiment."""
        entry = {key: getattr(self, key) for key in ("run", "config", "stop", "checkpoint_freq")}
        return {
            self.name: {**entry, **self.kept, **({"track": [*self.track]} if self.track else {})}
        }

    def is_named(self) -> bool:
        """Whether the user has given it its name."""
        return self.name not in (_SWEEP, _default_name(self.run, self.config))

    def trials(self) -> list[tuple[str, "Experiment"]]:
        """Returns each combination of its grids, by name. Without a grid, the one name is empty."""
        grid = {**self.config, "run": self.run}
        if (count := grids.count_trials(grid)) > grids.MOST_TRIALS:
            raise ConfigError(
                f"{self.name} has {count:,} trials, and a sweep takes {grids.MOST_TRIALS:,}."
            )
        return [
            (grids.trial_name(choices), self._replace(run=_algorithm(one.pop("run")), config=one))
            for choices, one in grids.combinations(grid)
        ]


def read_experiments(
    file: Path | None,
    run: str | None,
    env: str | None,
    config: str | None,
    stop: str | None,
    settings: Sequence[str] = (),
    swept: Sequence[str] = (),
    **flags: Any,
) -> list[Experiment]:
    """Returns a file's experiments with the flags laid over each, or the one of the flags alone.

    `settings` and `swept` are the texts of `--set` and `--grid`. Other `flags` are an entry's keys.
    """
    flags |= {"run": run, "env": env}
    for key, text in (("config", config), ("stop", stop)):
        if text is not None:
            flags[key] = parse_yaml(text, f"--{key}")
    overrides = _checked({k: v for k, v in flags.items() if v is not None}, "the flags")
    assigned = [_assignment(text, "--set") for text in settings]
    assigned += [_assignment(text, "--grid") for text in swept]
    keys = [key for key, _ in assigned]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{repeated[0]!r} is set twice. For a sweep, use --grid KEY=A,B.")
    for key, value in assigned:
        for part in reversed(key.split(".")):
            value = {part: value}
        overrides = _laid_over(overrides, value if key == "run" else {"config": value})
    entries = {None: {}} if file is None else _entries(file)
    # `stop` is replaced whole, or a goal that has been met could never be dropped.
    replaced = {key: overrides[key] for key in overrides.keys() & {"stop"}}
    if "seed" in overrides["config"]:
        entries = {name: entry | {"seeds": None} for name, entry in entries.items()}
    return [_experiment(name, _laid_over(e, overrides) | replaced) for name, e in entries.items()]


def _assignment(text: str, flag: str) -> tuple[str, Any]:
    """Returns the dotted key and the value in `key=value`. For `--grid`, the value is a grid."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and value and all(key.split("."))) or key.count(".") > _MOST_LEVELS:
        example = "lr=3e-4" if flag == "--set" else "lr=1e-3,3e-4"
        raise ConfigError(f"{flag} takes KEY=VALUE, such as {example}, not {brief(text)}.")
    if flag == "--set":
        return key, parse_yaml(value, f"{flag} {key}")
    return key, {grids.GRID: parse_yaml(f"[{value}]", f"{flag} {key}")}


def _laid_over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges, except that a grid replaces what it is laid over, and reaches into one beneath."""
    result = merged(base, changes)
    for key in base.keys() & changes.keys():
        old, new = base[key], changes[key]
        if grids.is_grid(new):
            result[key] = new
        elif grids.is_grid(old) and isinstance(old[grids.GRID], list) and isinstance(new, dict):
            each = [_laid_over({key: one}, {key: new})[key] for one in old[grids.GRID]]
            result[key] = {grids.GRID: each}
        elif isinstance(old, dict) and isinstance(new, dict) and "type" not in new:
            result[key] = _laid_over(old, new)
    return result


def _entries(file: Path) -> dict[Any, dict[str, Any]]:
    document = read_document(file)
    if not isinstance(document, dict) or not document:
        raise ConfigError(
            f"{file} must hold experiments, as `name: {{run: ..., env: ..., stop: ..., "
            f"config: ...}}`, but it holds {describe(document)}."
        )
    if any(isinstance(one, str) or grids.is_grid(one) for one in map(document.get, ("run", "env"))):
        document = {file.stem: document}
    return {str(name): _checked(entry, f"experiment {name!r}") for name, entry in document.items()}


def _checked(entry: Any, where: str) -> dict[str, Any]:
    """Returns the checked entry, with its `env` moved into its `config`."""
    if not isinstance(entry, dict):
        raise ConfigError(
            f"{where} must be a dictionary with 'run' and 'env', not {describe(entry)}."
        )
    for key, value in entry.items():
        if key == "seed":
            raise ConfigError(f"'seed' in {where} belongs under 'config'. 'seeds' is their number.")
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
    if "run" in config:
        raise ConfigError(f"'run' belongs beside 'config' in {where}, not inside it.")
    return {**entry, "config": config}


def _experiment(name: str | None, entry: dict[str, Any]) -> Experiment:
    run, config = entry.get("run"), entry["config"]
    if not grids.is_grid(run):
        _algorithm(run)
    if entry.get("checkpoint_at_end", True) is not True:
        raise ConfigError("'checkpoint_at_end' can only be true: a run is always saved at its end.")
    every = check_count("'checkpoint_freq'", entry.get("checkpoint_freq", 0), least=0)
    if entry.get("seeds") is not None:
        config = config | {"seed": _seed_grid(config.get("seed"), entry["seeds"])}
    track = [track] if isinstance(track := entry.get("track", []), str) else track
    if not (isinstance(track, list) and all(isinstance(one, str) for one in track)):
        raise ConfigError(f"'track' must be a list of names, not {describe(track)}.")
    kept = {key: entry[key] for key in KEPT_KEYS if key in entry}
    if not isinstance(kept.get("best_by"), str) and kept.keys() - {"keep_last"}:
        raise ConfigError("'best_by' must name the result key by which checkpoints are ranked.")
    name = name or _default_name(run, config)
    return Experiment(
        name, run, config, entry.get("stop", {}), every, (*dict.fromkeys(track),), kept
    )


def _algorithm(run: Any) -> str:
    if not isinstance(run, str):
        raise ConfigError("No algorithm is given. Set 'run', for example with --run PPO.")
    return run


def _default_name(run: Any, config: Mapping[str, Any]) -> str:
    env = config.get("env") or "logged"
    return _SWEEP if grids.is_grid(run) or grids.is_grid(env) else f"{run}-{env}"


def _seed_grid(seed: Any, count: Any) -> dict[str, list[int]]:
    """Returns a grid of `count` seeds, from the config's seed or the first of its grid."""
    if (count := check_count("'seeds'", count)) > grids.MOST_TRIALS:
        raise ConfigError(f"'seeds' is {count:,}, and a sweep takes {grids.MOST_TRIALS:,} trials.")
    grids.count_trials(seed, "seed")
    first = check_count("'seed'", next(grids.combinations(seed))[1] or 0, least=0)
    return {grids.GRID: list(range(first, first + count))}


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
