"""Runs' results as a pandas DataFrame."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rollflow.core.errors import ConfigError, check_names
from rollflow.results.runs import find_runs, grouped

if TYPE_CHECKING:
    import pandas as pd


def load_results(
    *folders: str | os.PathLike[str], keys: Sequence[str] | None = None
) -> "pd.DataFrame":
    """Returns a row for each iteration of every run, or trial of Tune's, in these folders.

    The columns are `folder`, `setting`, `seed` and the algorithm as `run`. Then come the result's
    keys joined with slashes, and the config's keys under `config/`. Runs that differ only in their
    seed have the same `setting`.

    With `keys`, only these keys of the results are read, beside `training_iteration`.
    """
    import pandas as pd

    if not folders:
        raise ConfigError("load_results needs a folder, such as load_results('runs').")
    keys = None if keys is None else ["training_iteration", *check_names("keys", keys)]
    found = find_runs([Path(folder).expanduser() for folder in folders], keys and keys[1:])
    frames = []
    for label, runs in grouped(found):
        for run in runs:
            results = pd.DataFrame(run.results, columns=keys and [*dict.fromkeys(keys)])
            own = {"folder": str(run.folder), "setting": label, "seed": run.config.get("seed")}
            own["run"] = run.settings.get("run")
            own |= {f"config/{key}": value for key, value in run.config.items()}
            settings = pd.DataFrame({key: [value] * len(results) for key, value in own.items()})
            results = results.drop(columns=[*own], errors="ignore")
            frames.append(pd.concat([settings.iloc[:, :4], results, settings.iloc[:, 4:]], axis=1))
    frames = [frame for frame in frames if len(frame)]
    if not frames:
        return pd.DataFrame(columns=["folder", "setting", "seed", "run", *(keys or ())])
    frame = pd.concat(frames, ignore_index=True).infer_objects()
    # A file has null for NaN, so a score that no result has had yet would not be a number.
    empty = [k for k in frame if not k.startswith("config/") and frame[k].isna().all()]
    return frame.astype(dict.fromkeys(empty, float))
