"""Finding runs, grouping their seeds, and putting each group's curves on one axis."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollflow.cli.results import PARAMS, RESULTS, flattened
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.files import os_errors_explained
from rollflow.core.notices import warn_once

_ITERATION = "training_iteration"
_MOST_POINTS = 2000
_MOST_KEYS_IN_A_LABEL = 3
# What a trainer says of itself in each result under Tune.
_TRAINER, _DIGEST = "trainer", "settings_digest"
_FOLDER_OF_A_TRIAL = re.compile(r"(.+?)_(?:[0-9a-f]{5}_\d{5}|[0-9a-f]{8})_")
_ADDRESS = " at 0x[0-9a-f]+"
_NAMELESS = re.compile("<lambda>|<locals>| object at 0x")


class Run(NamedTuple):
    """One run's folder, settings and results."""

    folder: Path
    settings: dict[str, str]
    """By flattened key. It is empty if they are not known."""
    results: list[dict[str, Any]]


class Band(NamedTuple):
    """The mean, lowest and highest value of several runs at each `x`."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


def find_runs(folders: Sequence[Path], keys: Sequence[str]) -> list[Run]:
    """Returns the runs and Tune's trials in these folders, with only `keys` of each result."""
    files: dict[Path, Path] = {}
    for folder in folders:
        if not folder.exists():
            raise ConfigError(f"There is no folder {folder}.")
        found = [folder] if folder.name == RESULTS else _results_under(folder)
        if not found:
            raise ConfigError(f"{folder} holds no run: there is no {RESULTS} in it.")
        files |= {file.resolve(): file for file in found}
    known: set[str] = set()
    results = {file.parent: _results(file, keys, known) for file in files.values()}
    runs = [Run(folder, _settings(folder, own), own) for folder, own in results.items()]
    for key in keys:
        if key not in known:
            raise ConfigError(f"No run has a number under {key!r}. {suggest(key, sorted(known))}")
    for run in runs:
        if not run.results:
            warn_once(f"{run.folder} has no results, and is left out.")
    return [run for run in runs if run.results]


def _results_under(folder: Path) -> list[Path]:
    found, visited = [], set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in visited:
            folders.clear()
        elif RESULTS in names:
            found.append(Path(place, RESULTS))
        visited.add(real)
    return sorted(found)


def _results(file: Path, keys: Sequence[str], known: set[str]) -> list[dict[str, Any]]:
    """Returns these keys of each result in a file. Adds every numeric key to `known`."""
    results: list[dict[str, Any]] = []
    with os_errors_explained("read", file), file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                flat = flattened(json.loads(line))
            except (ValueError, AttributeError, RecursionError):
                if not line.strip() or not line.endswith(b"\n"):  # It is still being written.
                    continue
                if not results and not file.with_name(PARAMS).exists():
                    break  # Some other program's file.
                raise ConfigError(f"{file}, line {number}, is not a result.") from None
            known.update(k for k, v in flat.items() if isinstance(v, int | float | None))
            results.append({key: flat.get(key) for key in (*keys, _ITERATION, _TRAINER, _DIGEST)})
    return results


def _settings(folder: Path, results: list[dict[str, Any]]) -> dict[str, str]:
    try:
        params = json.loads((folder / PARAMS).read_bytes())
        if params.keys() - {"earlier"} == {"run", "stop", "config"}:
            earlier = {"earlier": params.get("earlier", {})}
            flat = flattened({"run": params["run"].upper(), **params["config"], **earlier})
        else:
            flat = flattened(params) | _of_a_trial(folder, results)
    except (OSError, ValueError, AttributeError, TypeError):
        return {}
    return {key: _as_text(flat[key], _DIGEST in flat) for key in sorted(flat)}


def _of_a_trial(folder: Path, results: list[dict[str, Any]]) -> dict[str, str]:
    """Returns what identifies a trial's trainer and defaults, which its `params.json` lacks."""
    if results and all(result[_DIGEST] for result in results):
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
        others = {k: text for k, text in run.settings.items() if k.rpartition("/")[2] != "seed"}
        same = by_settings.setdefault(frozenset(others.items()) or run.folder, [])
        same.append(run._replace(settings=others))
        first = seen.setdefault(frozenset(run.settings.items()), run.folder)
        if first != run.folder and run.settings.get("seed", "None") != "None":
            warn_once(f"{first} and {run.folder} have one seed and share a line. Are they alike?")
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
    return ", ".join(name + shown) or _place(group)


def _place(group: Sequence[Run]) -> str:
    return Path(os.path.commonpath([run.folder.absolute() for run in group])).name


def band(runs: Sequence[Run], x: str, y: str) -> Band | None:
    """Returns the band of `y` over the stretch of `x` that all the runs cover, or None."""
    curves = []
    for run in runs:
        if len(curve := _curve(run, x, y)):
            curves.append(curve)
        else:
            warn_once(f"{run.folder} has no number under {y!r}, and is left out.")
    if not curves:
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    if first > last:
        folders = ", ".join(str(run.folder) for run in runs)
        raise ConfigError(f"These seeds have no stretch of {x!r} in common: {folders}.")
    if (longest := max(curve[-1, 0] for curve in curves)) > 1.05 * last:
        warn_once(f"A line ends with its shortest run, at {last:,.0f}. One ran to {longest:,.0f}.")
    at = np.unique(np.concatenate([curve[:, 0] for curve in curves]).clip(first, last))
    at = at if len(at) <= _MOST_POINTS else np.linspace(first, last, _MOST_POINTS)
    values = np.array([np.interp(at, *curve.T) for curve in curves])
    return Band(at, values.mean(0), values.min(0), values.max(0), len(curves))


def _curve(run: Run, x: str, y: str) -> np.ndarray:
    """Returns (x, y) rows. Where a restored run repeated iterations, its later results count."""
    kept: list[dict[str, Any]] = []
    for result in run.results:
        while kept and (kept[-1][_ITERATION] or -math.inf) >= (result[_ITERATION] or math.inf):
            kept.pop()
        kept.append(result)
    pairs = [(result[x], result[y]) for result in kept]
    points = [p for p in pairs if all(isinstance(v, int | float) and math.isfinite(v) for v in p)]
    if any(before[0] > after[0] for before, after in itertools.pairwise(points)):
        raise ConfigError(
            f"{x!r} goes down in {run.folder}. For --x, choose a key that only rises."
        )
    return np.array(list(dict(points).items()), float)
