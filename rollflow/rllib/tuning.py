"""Ray Tune's functions as RLlib 1.x's programs call them."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from ray import tune

from rollflow.core.ray_compat import checkpoints_with_metric
from rollflow.rllib.trainers import TRAINERS


def report(metrics: Any = None, **more: Any) -> None:
    """Reports a result from a function, as a dictionary or as keywords."""
    tune.report({**(metrics or {}), **more})


def get_trial_dir() -> str:
    """Returns the running trial's folder."""
    return tune.get_context().get_trial_dir()


def _with_reporter(function: Callable[..., Any]) -> Callable[..., Any]:
    def trainable(config: dict[str, Any]) -> Any:
        return function(config, report)

    trainable.__name__ = function.__name__
    return trainable


def run(run_or_experiment: Any, *, local_dir: Any = None, **options: Any) -> Any:
    """Does `tune.run`, with RLlib's trainers by name, `local_dir`, and a `reporter` argument."""
    trainable = TRAINERS.get(run_or_experiment, run_or_experiment)
    if inspect.isfunction(trainable) and "reporter" in inspect.signature(trainable).parameters:
        trainable = _with_reporter(trainable)
    if local_dir is not None:
        options["storage_path"] = os.path.abspath(os.path.expanduser(local_dir))
    analysis = tune.run(trainable, **options)
    analysis.get_trial_checkpoints_paths = lambda trial, metric=None: [  # type: ignore[attr-defined]
        (checkpoint.path, score)
        for checkpoint, score in checkpoints_with_metric(analysis, trial, metric)
    ]
    return analysis
