"""Sending a run's settings and results to MLflow or Weights & Biases, through their own clients."""

import contextlib
import importlib.util
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollflow.core.errors import ConfigError, check_choice
from rollflow.core.files import write_file
from rollflow.core.imports import import_extra
from rollflow.core.notices import warn_once
from rollflow.results.files import flattened

IDS = "trackers.json"
_LONGEST_PARAMETER = 500


class _MLflow:
    def __init__(self, folder: Path, group: str, config: Mapping[str, Any], id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, entities

        self._entities, self._client = entities, (client := MlflowClient())
        if id is not None:
            client.update_run(id, "RUNNING")
            self.id = id
            return  # MLflow never changes a parameter that it has.
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", group)
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name)
            except Exception:
                if client.get_experiment_by_name(name) is None:  # Else another trial has made it.
                    raise
        experiment = client.get_experiment_by_name(name).experiment_id
        self.id = client.create_run(experiment, run_name=folder.name).info.run_id
        texts = {_key(k): str(v)[:_LONGEST_PARAMETER] for k, v in flattened(config).items()}
        client.log_batch(self.id, params=[entities.Param(*pair) for pair in texts.items()])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [self._entities.Metric(_key(k), v, now, step) for k, v in values.items()]
        self._client.log_batch(self.id, metrics)

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


def _key(name: str) -> str:
    """Returns a name without the characters that MLflow refuses."""
    return re.sub(r"[^\w\-/ ]|/(?=/|$)|^/", "_", name)[:250]


class _WandB:
    def __init__(self, folder: Path, group: str, config: Mapping[str, Any], id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        project = os.environ.get("WANDB_PROJECT", "rollflow")
        place = {"project": project, "group": group, "name": folder.name, "dir": folder}
        self._run = wandb.init(**place, id=id, resume=id and "allow", reinit="create_new")  # type: ignore[arg-type]
        self._run.config.update(dict(config), allow_val_change=True)
        # Not W&B's own step, which would drop the results of iterations that are repeated.
        self._run.define_metric("*", step_metric="timesteps_total")
        self.id = self._run.id

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"timesteps_total": step, **values})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


_CLASSES: dict[str, type[_MLflow | _WandB]] = {"mlflow": _MLflow, "wandb": _WandB}


def check_trackers(names: Sequence[str]) -> None:
    """Raises `ConfigError` for a tracker that is unknown or not installed."""
    for name in names:
        check_choice("'track'", name, _CLASSES)
        if importlib.util.find_spec(name) is None:
            import_extra(name, name, "--track")


class Trackers:
    """The trackers of one run. A resumed run goes on with the same run in each of them."""

    def __init__(
        self, names: Sequence[str], folder: Path, group: str, config: Mapping[str, Any]
    ) -> None:
        self._open: dict[str, _MLflow | _WandB] = {}
        file = folder / IDS
        for name in names:
            try:
                ids = json.loads(file.read_bytes()) if file.exists() else {}
                self._open[name] = _CLASSES[name](folder.absolute(), group, config, ids.get(name))
                write_file(file, json.dumps(ids | {name: self._open[name].id}).encode())
            except Exception as error:
                self.__exit__(type(error))
                raise ConfigError(f"Cannot log to {name}: {error}") from error

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Sends an iteration's numbers."""
        for name, tracker in self._open.items():
            with _only_a_warning(name):
                tracker.log(step, values)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, error_type: type | None, *rest: object) -> None:
        for name, tracker in self._open.items():
            with _only_a_warning(name):
                tracker.close(has_failed=error_type is not None)


@contextlib.contextmanager
def _only_a_warning(name: str) -> Iterator[None]:
    """A tracker's outage must not end a run, whose folder has every result."""
    try:
        yield
    except Exception as error:
        warn_once(f"{name} is missing some results, after {type(error).__name__}. The run goes on.")
