"""One run of the command line: its trainer, its folder, and when it is saved."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollflow.cli import run_folder
from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.run_folder import RunFolder
from rollflow.cli.stopping import StopCriteria
from rollflow.cli.trackers import Trackers, check_trackers
from rollflow.core.errors import CheckpointError, ConfigError
from rollflow.core.interruption import CutShort
from rollflow.core.notices import logger
from rollflow.results.files import as_json_data, finite_numbers, step_of
from rollflow.training import KeptCheckpoints, best_checkpoint
from rollflow.training.checkpoints.files import FOLDER_IN_A_RUN, MANIFEST

SECONDS_BETWEEN_CHECKPOINTS = 300
_PATIENCE_AT_THE_END_S = 3.0
_OF_EVALUATION = ("evaluation/", "latest_evaluation/")


class TrainingRun:
    """One experiment without grids. Making it checks what can be checked, and starts nothing.

    Without a `path`, it gets a new folder when it is opened.
    """

    trainer: Any
    folder: RunFolder
    reason: str | None = None
    """Why it has stopped, once it has met a stop criterion."""

    def __init__(self, experiment: Experiment, path: Path | None, resume: bool) -> None:
        self.experiment, self.path = experiment, path
        self.resume = resume and path is not None and (path / FOLDER_IN_A_RUN / MANIFEST).exists()
        has_own_keys = ":" in experiment.run or bool(experiment.config.get("callbacks"))
        self.stop = StopCriteria(experiment.stop, has_own_keys)
        ranked = {key: math.inf} if (key := experiment.kept.get("best_by")) else {}
        self._ranked = StopCriteria(ranked, has_own_keys, "'best_by' key")
        may_evaluate = has_own_keys or experiment.config.get("evaluation_interval")
        for kind, keys in (("stop", self.stop.goals), ("'best_by'", ranked)):
            if not may_evaluate and any(key.startswith(_OF_EVALUATION) for key in keys):
                raise ConfigError(f"A {kind} key under 'evaluation' needs 'evaluation_interval'.")
        if experiment.config.get("run_folder") is not None:
            raise ConfigError("Leave out 'run_folder'. The run's folder is --out.")
        place = path or run_folder.DEFAULT_PARENT / "-"
        if not self.resume:
            run_folder.check_is_free(place)
        KeptCheckpoints(place, **experiment.kept)
        check_trackers(experiment.track)
        self.trainer_class = trainer_class(experiment.run)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Starts or resumes the trainer, and saves it however the block ends."""
        with contextlib.ExitStack() as stack:
            self._start(stack)
            try:
                yield
            except CutShort:
                pass
            except (Exception, SystemExit):
                self._save_after_failure()
                raise
            if self.reason is None:
                self.trainer.workers.patience_s = _PATIENCE_AT_THE_END_S
            self._save_or_exit()
            self._keep(self._kept.keep_as_last)
        if self.reason and self.experiment.kept.get("best_by"):
            try:
                best_checkpoint(self.path)
            except CheckpointError as error:
                logger.warning("%s", error)

    def _start(self, stack: contextlib.ExitStack) -> None:
        experiment, is_default = self.experiment, self.path is None
        path = self.path = self.path or run_folder.new_default_folder(experiment.name)
        open_folder = functools.partial(RunFolder, path, self.resume)
        if self.resume:
            self.folder = stack.enter_context(contextlib.closing(open_folder()))
        try:
            given = experiment.config | {"run_folder": str(path.absolute())}
            trainer = self.trainer = stack.enter_context(self.trainer_class(given))
        except BaseException:
            with contextlib.suppress(OSError):  # A refused config leaves no folder behind.
                if is_default:
                    os.removedirs(path)
            raise
        if self.resume:
            trainer.restore(self.folder.checkpoint)
        else:
            self.folder = stack.enter_context(contextlib.closing(open_folder()))
        config = {key: value for key, value in trainer.config.items() if key != "run_folder"}
        last = self.folder.begin(experiment, config, trainer.iteration)
        self.reason = last and self.stop.reached_by(last)
        settings = as_json_data({"run": experiment.run, **config})
        trackers = Trackers(experiment.track, path, experiment.name, settings)
        self._trackers = stack.enter_context(trackers)
        self._kept = KeptCheckpoints(path, **experiment.kept)
        if not self.resume:
            self._save_or_exit()
        self._keep(self._kept.keep_if_best, {})
        self._saved_at = time.monotonic()

    def record(self, result: dict[str, Any]) -> None:
        """Writes the trainer's latest result, saves if that is due, and sets `reason`."""
        try:
            self.folder.write(result)
        except OSError as error:
            sys.exit(f"Error: Cannot write the results to {self.path} ({error}).")
        self._trackers.log(step_of(result), finite_numbers(result))
        self._keep(self._kept.keep_if_best, result)
        every = self.experiment.checkpoint_freq
        waited = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        if self.trainer.iteration % every == 0 if every else waited:
            if failure := self._save():  # A later save may yet succeed.
                logger.warning("%s", failure)
            self._keep(self._kept.keep_as_last)
        trained = self.trainer.workers.local_worker().policies_to_train
        self.reason = self.stop.met_by(result, trained)
        self._ranked.met_by(result, trained)  # Raises if the key can never come.

    def _keep(self, keep: Callable[..., None], *arguments: Any) -> None:
        try:
            keep(self.trainer, *arguments)
        except OSError as error:
            logger.warning("Cannot keep iteration %s (%s).", self.trainer.iteration, error)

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
