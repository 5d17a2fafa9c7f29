"""`rollflow train`."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from rollflow.cli import run_folder
from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.interrupts import Interrupts
from rollflow.cli.progress import progress_display, say
from rollflow.cli.run_folder import RunFolder
from rollflow.cli.stopping import StopCriteria
from rollflow.core.errors import ConfigError
from rollflow.core.interruption import CutShort
from rollflow.core.notices import logger
from rollflow.core.ray_runtime import start_ray, stop_ray
from rollflow.training.checkpoints.files import FOLDER_IN_A_RUN, MANIFEST

SECONDS_BETWEEN_CHECKPOINTS = 300
_PATIENCE_AT_THE_END_S = 3.0
_OF_EVALUATION = ("evaluation/", "latest_evaluation/")


def join_cluster(address: str, experiments: list[Experiment]) -> None:
    """Connects to the Ray cluster at `address`, once each experiment is known to have workers."""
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
    with Interrupts() as interrupts:
        try:
            paths = _folders(experiments, out)
            runs = [_Run(e, path, resume) for e, path in zip(experiments, paths, strict=True)]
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
    """Returns each experiment's folder. None stands for a default one, made as it starts."""
    names = [run_folder.folder_name(experiment.name) for experiment in experiments]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"Two experiments would share a folder. Rename one: {', '.join(names)}.")
    if out is None:
        return [None] * len(names)
    return [out] if len(names) == 1 else [out / name for name in names]


class _Run:
    """One experiment. Making it checks what can be checked, and `train` runs it."""

    trainer: Any
    folder: RunFolder

    def __init__(self, experiment: Experiment, path: Path | None, resume: bool) -> None:
        self.experiment, self.path = experiment, path
        self.resume = resume and path is not None and (path / FOLDER_IN_A_RUN / MANIFEST).exists()
        has_own_keys = ":" in experiment.run or bool(experiment.config.get("callbacks"))
        self.stop = StopCriteria(experiment.stop, has_own_keys)
        may_evaluate = has_own_keys or experiment.config.get("evaluation_interval")
        if not may_evaluate and any(key.startswith(_OF_EVALUATION) for key in self.stop.goals):
            raise ConfigError("A stop key under 'evaluation' needs 'evaluation_interval'.")
        if not self.resume:
            run_folder.check_is_free(path or run_folder.DEFAULT_PARENT / "-")
        self.trainer_class = trainer_class(experiment.run)

    def train(self, interrupts: Interrupts, plain: bool) -> None:
        """Trains until a stop criterion or a signal, and saves however it ends."""
        with contextlib.ExitStack() as stack:
            last = self._start(stack, interrupts)
            try:
                reason = (last and self.stop.reached_by(last)) or self._iterate(interrupts, plain)
            except CutShort:
                reason = None
            except (Exception, SystemExit):
                self._save_after_failure()
                raise
            if reason is None:
                self.trainer.workers.patience_s = _PATIENCE_AT_THE_END_S
            self._save_or_exit()
        interrupts.deferring = False
        say(f"Stopped: {reason or 'interrupted'}. The results and checkpoint are in {self.path}")

    def _start(self, stack: contextlib.ExitStack, interrupts: Interrupts) -> Any:
        """Opens the trainer and the folder. Returns the last result of a resumed run."""
        if self.resume:
            self._open_folder(stack)
        # From here on, since Ray can crash if it is interrupted while it starts.
        interrupts.deferring = True
        trainer = self.trainer = stack.enter_context(self.trainer_class(self.experiment.config))
        if self.resume:
            trainer.restore(self.folder.checkpoint)
        else:  # A new folder is made last, so that a refused config leaves none behind.
            self._open_folder(stack)
        last = self.folder.begin(self.experiment, trainer.config, trainer.iteration)
        name = self.experiment.name
        if self.resume:
            say(f"Resuming {name} in {self.path} after iteration {trainer.iteration}")
        else:
            self._save_or_exit()
            say(f"Training {name} into {self.path}")
        self._saved_at = time.monotonic()
        return last

    def _open_folder(self, stack: contextlib.ExitStack) -> None:
        self.path = self.path or run_folder.new_default_folder(self.experiment.name)
        self.folder = stack.enter_context(contextlib.closing(RunFolder(self.path, self.resume)))

    def _iterate(self, interrupts: Interrupts, plain: bool) -> str | None:
        """Runs iterations. Returns why it stopped, or None for a signal."""
        reason, trainer, every = None, self.trainer, self.experiment.checkpoint_freq
        with progress_display(self.experiment.name, self.stop.goals, plain) as show:
            while reason is None and interrupts.received is None:
                with interrupts.iteration():
                    result = trainer.train()
                try:
                    self.folder.write(result)
                except OSError as error:
                    sys.exit(f"Error: Cannot write the results to {self.path} ({error}).")
                show(result)
                waited = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
                is_due = trainer.iteration % every == 0 if every else waited
                if is_due and (failure := self._save()):  # A later save may yet succeed.
                    logger.warning("%s", failure)
                reason = self.stop.met_by(result, trainer.workers.local_worker().policies_to_train)
        return reason

    def _save(self, caught: type[Exception] = OSError) -> str | None:
        """Saves the trainer. Returns a message if that fails with an error of the type `caught`."""
        checkpoint = self.folder.checkpoint
        try:
            self.trainer.save(checkpoint)
        except caught as error:
            cause = error if isinstance(error, OSError) else repr(error)
            return f"Cannot save to {checkpoint} ({cause}). Any checkpoint there is still whole."
        finally:
            self._saved_at = time.monotonic()
        return None

    def _save_or_exit(self) -> None:
        if failure := self._save():
            sys.exit(f"Error: {failure}")

    def _save_after_failure(self) -> None:
        """Tries to save. It raises nothing, so that the run's own error is the one that is seen."""
        self.trainer.workers.patience_s = _PATIENCE_AT_THE_END_S
        saved = f"The run has failed, and is saved in {self.folder.checkpoint}."
        logger.warning("%s", self._save(Exception) or saved)
