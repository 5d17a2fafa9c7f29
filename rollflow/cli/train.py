"""`rollflow train`."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any

from rollflow.cli import run_folder
from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.interrupts import Interrupts
from rollflow.cli.progress import notices_shown, progress_display, say
from rollflow.cli.run_folder import RunFolder
from rollflow.cli.stopping import StopCriteria
from rollflow.core.errors import ConfigError
from rollflow.core.interruption import CutShort
from rollflow.core.notices import logger
from rollflow.core.ray_runtime import start_ray, stop_ray
from rollflow.training.checkpoints.files import FOLDER_IN_A_RUN, MANIFEST

SECONDS_BETWEEN_CHECKPOINTS = 300
_PATIENCE_AT_THE_END_S = 3.0


def join_cluster(address: str, experiments: list[Experiment]) -> None:
    for experiment in experiments:
        if not trainer_class(experiment.run).resolve_config(experiment.config)["num_workers"]:
            raise ConfigError(f"--address is for remote workers, but {experiment.name} has none.")
    os.environ["RAY_ADDRESS"] = address
    try:
        start_ray()
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from error


def train_all(experiments: list[Experiment], out: Path | None, resume: bool, plain: bool) -> None:
    """Checks every experiment, then runs one after another."""
    with Interrupts() as interrupts, notices_shown():
        try:
            runs = [
                _Run(e, path, resume)
                for e, path in zip(experiments, _folders(experiments, out), strict=True)
            ]
            if resume and not any(run.resume for run in runs):
                raise ConfigError(f"{out} holds no checkpoint to resume from.")
            for run in runs[1:]:
                run.trainer_class.check_config(run.experiment.config)
            for run in runs:
                if interrupts.received is None:
                    run.train(interrupts, plain)
        except KeyboardInterrupt:
            interrupts.received = interrupts.received or signal.SIGINT
        finally:
            stop_ray()
    if interrupts.received is not None:
        raise SystemExit(128 + interrupts.received)


def _folders(experiments: list[Experiment], out: Path | None) -> list[Path | None]:
    """None for each if they are to get default folders, which are made as they start."""
    names = [run_folder.folder_name(experiment.name) for experiment in experiments]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"Two experiments would share a folder. Rename one: {', '.join(names)}.")
    if out is None:
        return [None] * len(names)
    return [out] if len(names) == 1 else [out / name for name in names]


class _Run:
    def __init__(self, experiment: Experiment, path: Path | None, resume: bool) -> None:
        self.experiment = experiment
        self.path = path
        self.resume = resume and path is not None and (path / FOLDER_IN_A_RUN / MANIFEST).exists()
        has_own_keys = ":" in experiment.run or bool(experiment.config.get("callbacks"))
        self.stop = StopCriteria(experiment.stop, has_own_keys)
        if any(
            key.startswith(("evaluation/", "latest_evaluation/")) for key in self.stop.goals
        ) and not (has_own_keys or experiment.config.get("evaluation_interval")):
            raise ConfigError(
                "A stop key under 'evaluation' needs 'evaluation_interval' to be set."
            )
        if not self.resume:
            run_folder.check_is_free(path or run_folder.DEFAULT_PARENT / "-")
        self.trainer_class = trainer_class(experiment.run)

    def train(self, interrupts: Interrupts, plain: bool) -> None:
        experiment = self.experiment
        with contextlib.ExitStack() as stack:

            def open_folder() -> RunFolder:
                self.path = self.path or run_folder.new_default_folder(experiment.name)
                return stack.enter_context(contextlib.closing(RunFolder(self.path, self.resume)))

            # A new folder is made last, so that a refused config leaves none behind.
            resumed = open_folder() if self.resume else None
            # From here on, since Ray can crash if it is interrupted while it starts.
            interrupts.deferring = True
            trainer = stack.enter_context(self.trainer_class(experiment.config))
            folder = resumed or open_folder()
            if resumed:
                trainer.restore(folder.checkpoint)
            last = folder.begin(experiment, trainer.config, trainer.iteration)
            saver = _Saver(trainer, folder.checkpoint, experiment.checkpoint_freq)
            if resumed:
                say(
                    f"Resuming {experiment.name} in {self.path} after iteration {trainer.iteration}"
                )
            else:
                saver.save()
                say(f"Training {experiment.name} into {self.path}")
            try:
                reason = last and self.stop.reached_by(last)
                reason = reason or self._iterate(trainer, folder, saver, interrupts, plain)
            except CutShort:
                reason = None
            except (Exception, SystemExit):
                saver.save_after_failure()
                raise
            if reason is None:
                trainer.workers.patience_s = _PATIENCE_AT_THE_END_S
            saver.save()
        interrupts.deferring = False
        say(f"Stopped: {reason or 'interrupted'}. The results and checkpoint are in {self.path}")

    def _iterate(
        self, trainer: Any, folder: RunFolder, saver: "_Saver", interrupts: Interrupts, plain: bool
    ) -> str | None:
        """Returns why it stopped, or None for a signal."""
        reason = None
        with progress_display(self.experiment.name, self.stop.goals, plain) as show:
            while reason is None and interrupts.received is None:
                with interrupts.iteration():
                    result = trainer.train()
                try:
                    folder.write(result)
                except OSError as error:
                    raise SystemExit(
                        f"Error: Cannot write the results to {self.path} ({error})."
                    ) from None
                show(result)
                saver.save_if_due()
                reason = self.stop.met_by(result, trainer.workers.local_worker().policies_to_train)
        return reason


class _Saver:
    def __init__(self, trainer: Any, folder: Path, every: int) -> None:
        self._trainer = trainer
        self._folder = folder
        self._every = every
        self._saved_at = time.monotonic()

    def save(self) -> None:
        if failure := self._try_to_save():
            raise SystemExit(f"Error: {failure}")

    def save_after_failure(self) -> None:
        """It raises nothing, so that the run's own error is the one that is seen."""
        self._trainer.workers.patience_s = _PATIENCE_AT_THE_END_S
        try:
            failure = self._try_to_save()
        except Exception as error:
            failure = (
                f"Cannot save to {self._folder} ({error!r}). Any checkpoint there is still whole."
            )
        logger.warning("%s", failure or f"The run has failed, and is saved in {self._folder}.")

    def _try_to_save(self) -> str | None:
        try:
            self._trainer.save(self._folder)
        except OSError as error:
            return f"Cannot save to {self._folder} ({error}). Any checkpoint there is still whole."
        finally:
            self._saved_at = time.monotonic()
        return None

    def save_if_due(self) -> None:
        """A periodic save that fails does not end the run. The last one may yet succeed."""
        waited = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        is_due = self._trainer.iteration % self._every == 0 if self._every else waited
        if is_due and (failure := self._try_to_save()):
            logger.warning("%s", failure)
