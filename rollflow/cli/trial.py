"""One trial of a sweep, in the process that Tune starts for it."""

import contextlib
import dataclasses
import os
import sys
import time
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ray import tune

from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.progress import progress_line
from rollflow.cli.run_folder import SWEEP
from rollflow.cli.training_run import TrainingRun
from rollflow.core.errors import ConfigError
from rollflow.core.files import write_file
from rollflow.core.interruption import CutShort

ERROR = "error.txt"
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclasses.dataclass(frozen=True)
class Trial:
    """A run in the folder `name` of a sweep, which stops early if the `stop_file` appears."""

    name: str
    experiment: Experiment
    sweep_folder: Path
    stop_file: Path
    working_folder: str


class SweepTrainable(tune.Trainable):
    """Runs `config["trial"]`. Each of its results has a `line` for the user."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        experiment = config["trial"].experiment
        return trainer_class(experiment.run).default_resource_request(experiment.config)

    def setup(self, config: dict[str, Any]) -> None:
        self._trial: Trial = config["trial"]
        self._folder = self._trial.sweep_folder / self._trial.name
        self._lines = self._train()

    def step(self) -> dict[str, Any]:
        ended = {"done": True, "has_finished": False, "has_failed": False}
        try:
            return {"line": next(self._lines)}
        except StopIteration as stop:
            line = f"Stopped: {stop.value or 'interrupted'}."
            return ended | {"line": line, "has_finished": bool(stop.value)}
        except (Exception, SystemExit) as error:
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                write_file(self._folder / ERROR, traceback.format_exc().encode(errors="replace"))
            cause = getattr(error, "cause", error)
            return ended | {"line": f"Failed: {type(cause).__name__}: {cause}", "has_failed": True}

    def _train(self) -> Generator[str, None, str | None]:
        """Yields a line now and then. Returns the reason for stopping, or None if interrupted."""
        trial = self._trial
        if not (trial.sweep_folder / SWEEP).is_file():
            raise ConfigError(
                f"This node cannot see {trial.sweep_folder}. Put --out on a shared disk."
            )
        if trial.stop_file.exists():
            return None
        with contextlib.suppress(OSError):  # So that relative paths mean what the user meant.
            os.chdir(trial.working_folder)
            sys.path.append(trial.working_folder)
        run = TrainingRun(trial.experiment, self._folder, resume=True)
        with run.opened():
            (self._folder / ERROR).unlink(missing_ok=True)
            yield f"Resuming after iteration {run.trainer.iteration}." if run.resume else "Started."
            reported_at = time.monotonic()
            while run.reason is None and not trial.stop_file.exists():
                run.record(result := run.trainer.train())
                if time.monotonic() - reported_at >= _SECONDS_BETWEEN_REPORTS:
                    yield progress_line(result)
                    reported_at = time.monotonic()
        return run.reason

    def cleanup(self) -> None:
        # Tune has stopped it between two iterations, where it can be saved.
        with contextlib.suppress(StopIteration, CutShort):
            self._lines.throw(CutShort)
