"""Finding and reading runs, and grouping those that differ only in their seeds."""

import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.files import os_errors_explained
from rollflow.core.notices import warn_once
from rollflow.results.files import PARAMS, RESULTS, flattened, reached_goal

_ITERATION = "training_iteration"
_MOST_KEYS_IN_A_LABEL = 3
# What a trainer says of itself in each result under Tune.
_TRAINER, _DIGEST = "trainer", "settings_digest"
_FOLDER_OF_A_TRIAL = re.compile(r"(.+?)_(?:[0-9a-f]{5}_\d{5}|[0-9a-f]{8})_")
_ADDRESS = " at 0x[0-9a-f]+"
_NAMELESS = re.compile("<lambda>|<locals>| object at 0x")


class Run(NamedTuple):
    """One run's folder, settings and results."""

    folder: Path
    results: list[dict[str, Any]]
    """By flattened key. Where a restored run repeated iterations, these are its later results."""
    settings: dict[str, str]
    """What tells it from other runs, as text by flattened key. It is empty if that is not known."""
    config: dict[str, Any]
    name: str | None
    """The name that the user gave its experiment."""
    is_finished: bool
    """False if it has stop conditions, and has met none."""


def find_runs(folders: Sequence[Path], keys: Sequence[str] | None) -> list[Run]:
    """Returns the runs and Tune's trials in these folders, with `keys` of each result, or all."""
    files: dict[Path, Path] = {}
    for folder in folders:
        if not folder.exists():
            raise ConfigError(f"There is no folder {folder}.")
        found = [folder] if folder.name == RESULTS else _results_under(folder)
        if not found:
            raise ConfigError(f"{folder} holds no run: there is no {RESULTS} in it.")
        files |= {file.resolve(): file for file in found}
    known: set[str] = set()
    runs = [_read_run(file, keys, known) for file in files.values()]
    for key in keys or ():
        if key not in known:
            raise ConfigError(f"No run has a number under {key!r}. {suggest(key, sorted(known))}")
    return runs


def _results_under(folder: Path) -> list[Path]:
    found, visited = [], set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in visited:
            folders.clear()
        elif RESULTS in names:
            found.append(Path(place, RESULTS))
        visited.add(real)
    return sorted(found)


def _read_run(file: Path, keys: Sequence[str] | None, known: set[str]) -> Run:
    """Reads the run whose results are in this file. Adds every numeric key to `known`."""
    results: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    for last in _lines(file):
        known.update(k for k, v in last.items() if isinstance(v, int | float | None))
        iteration = last.get(_ITERATION) or math.inf
        while results and (results[-1].get(_ITERATION) or -math.inf) >= iteration:
            results.pop()
        wanted = last if keys is None else (*keys, _ITERATION, _TRAINER, _DIGEST)
        results.append({sys.intern(key): last.get(key) for key in wanted})
    try:
        params = json.loads(file.with_name(PARAMS).read_bytes())
        if params.keys() - {"earlier", "name"} == {"run", "stop", "config"}:
            config, name = flattened(params["config"]), params.get("name")
            goals = flattened(params["stop"])
            run = params["run"] if ":" in params["run"] else params["run"].upper()
            flat = flattened({"run": run, "earlier": params.get("earlier", {})})
        else:
            config, name, goals = flattened(params), None, {}
            flat = _of_a_trial(file.parent, results)
        is_finished = not goals or bool(last.get("done") or reached_goal(goals, last))
    except (OSError, ValueError, AttributeError, TypeError):
        return Run(file.parent, results, {}, {}, None, True)
    flat = {key: value for key, value in config.items() if key != "run_folder"} | flat
    settings = {key: _as_text(flat[key], _DIGEST in flat) for key in sorted(flat)}
    return Run(file.parent, results, settings, config, name and str(name), is_finished)


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yields each result in a file, flattened."""
    has_results = False
    with os_errors_explained("read", file), file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                flat = flattened(json.loads(line))
            except (ValueError, AttributeError, RecursionError):
                if not line.strip() or not line.endswith(b"\n"):  # It is still being written.
                    continue
                if not has_results and not file.with_name(PARAMS).exists():
                    break  # Some other program's file.
                raise ConfigError(f"{file}, line {number}, is not a result.") from None
            has_results = True
            yield flat


def _of_a_trial(folder: Path, results: list[dict[str, Any]]) -> dict[str, str]:
    """Returns what identifies a trial's trainer and defaults, which its `params.json` lacks."""
    if results and all(result.get(_DIGEST) for result in results):
        digests = (digest for digest, _ in itertools.groupby(r[_DIGEST] for r in results))
        return {"run": results[-1][_TRAINER], _DIGEST: " ".join(digests)}
    if named := _FOLDER_OF_A_TRIAL.match(folder.name):
        return {"run": named[1]}
    return {_DIGEST + "/experiment": str(folder.absolute().parent)}  # One has one trainer.


def _as_text(value: Any, has_digest: bool) -> str:
    """Returns a setting's text without memory addresses, unless only they tell lambdas apart."""
    text = str(value)
    return text if _NAMELESS.search(text) and not has_digest else re.sub(_ADDRESS, "", text)


def grouped(runs: Sequence[Run]) -> list[tuple[str, list[Run]]]:
    """Groups the runs that differ only in their seed, and gives each group a label."""
    by_settings: dict[Any, list[Run]] = {}
    seen: dict[Any, Path] = {}
    for run in runs:
        if not run.results and not run.settings:
            warn_once(f"{run.folder} has no results, and is left out.")
            continue
        others = {k: text for k, text in run.settings.items() if k.rpartition("/")[2] != "seed"}
        same = by_settings.setdefault(frozenset(others.items()) or run.folder, [])
        same.append(run._replace(settings=others))
        first = seen.setdefault(frozenset(run.settings.items()), run.folder)
        if first != run.folder and run.settings.get("seed", "None") != "None":
            warn_once(f"{first} and {run.folder} have one seed, and count as two. Are they alike?")
    groups = list(by_settings.values())
    labels = [_label(group, groups) for group in groups]
    return [
        (label if labels.count(label) == 1 else f"{label} in {_place(group)}", group)
        for label, group in zip(labels, groups, strict=True)
    ]


def _label(group: Sequence[Run], groups: Sequence[Sequence[Run]]) -> str:
    if not (own := group[0].settings):
        return _place(group)
    name = [own[key] for key in ("run", "env") if key in own]
    rivals = [
        other[0].settings
        for other in groups
        if other[0].settings and all(other[0].settings.get(k) == own.get(k) for k in ("run", "env"))
    ]
    differing = [key for key in own if any(rival.get(key) != own[key] for rival in rivals)]
    differing = [key for key in differing if not key.startswith(_DIGEST)]
    shown = [f"{key}={own[key][:30]}" for key in differing[:_MOST_KEYS_IN_A_LABEL]]
    label = ", ".join(name + shown) or _place(group)
    given = {run.name for run in group}
    return f"{group[0].name}: {label}" if len(given) == 1 and group[0].name else label


def _place(group: Sequence[Run]) -> str:
    return Path(os.path.commonpath([run.folder.absolute() for run in group])).name
