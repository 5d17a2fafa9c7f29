"""`rollflow train`, for experiments that run one after another in this process."""

import os
import signal
from pathlib import Path

from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.interrupts import Interrupts
from rollflow.cli.progress import progress_display, say
from rollflow.cli.run_folder import experiment_folders
from rollflow.cli.training_run import TrainingRun
from rollflow.core.errors import ConfigError
from rollflow.core.ray_runtime import start_ray, stop_ray


def join_cluster(address: str) -> None:
    """Connects to the Ray cluster at `address`."""
    os.environ["RAY_ADDRESS"] = address
    try:
        start_ray()
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from error


def train_all(
    experiments: list[Experiment], out: Path | None, resume: bool, plain: bool, address: str | None
) -> None:
    """Checks every experiment, then runs one after another."""
    if address is not None:
        for one in experiments:
            if not trainer_class(one.run).resolve_config(one.config)["num_workers"]:
                raise ConfigError(f"--address is for remote workers, but {one.name} has none.")
        join_cluster(address)
    with Interrupts() as interrupts:
        try:
            paths = experiment_folders(experiments, out or Path())
            runs = [
                TrainingRun(experiment, out and path, resume)
                for experiment, path in zip(experiments, paths, strict=True)
            ]
            if resume and not any(run.resume for run in runs):
                raise ConfigError(f"{out} holds no checkpoint to resume from.")
            for run in runs[1:]:
                run.trainer_class.check_config(run.experiment.config)
            for run in runs:
                if interrupts.received is None:
                    _train(run, interrupts, plain)
        except KeyboardInterrupt:
            interrupts.received = interrupts.received or signal.SIGINT
        finally:
            stop_ray()
    if interrupts.received is not None:
        raise SystemExit(128 + interrupts.received)


def _train(run: TrainingRun, interrupts: Interrupts, plain: bool) -> None:
    """Trains until a stop criterion or a signal."""
    name = run.experiment.name
    # From here on, since Ray can crash if it is interrupted while it starts.
    interrupts.deferring = True
    with run.opened():
        if run.resume:
            say(f"Resuming {name} in {run.path} after iteration {run.trainer.iteration}")
        else:
            say(f"Training {name} into {run.path}")
        with progress_display(name, run.stop.goals, plain) as show:
            while run.reason is None and interrupts.received is None:
                with interrupts.iteration():
                    result = run.trainer.train()
                show(result)
                run.record(result)
    interrupts.deferring = False
    say(f"Stopped: {run.reason or 'interrupted'}. The results and checkpoint are in {run.path}")
