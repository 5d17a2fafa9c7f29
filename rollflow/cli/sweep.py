"""`rollflow train`, for seeds and grids: trials that run side by side on Tune.

Tune only places them. Each keeps a run's folder, and a sweep resumes from those alone.
"""

import collections
import contextlib
import logging
import math
import os
import secrets
import signal
import tempfile
import time
from pathlib import Path
from types import FrameType
from typing import Any

from ray import tune

from rollflow.cli import run_folder
from rollflow.cli.documents import format_yaml
from rollflow.cli.experiments import Experiment, read_experiments
from rollflow.cli.interrupts import handle_endings, tell
from rollflow.cli.progress import say
from rollflow.cli.train import join_cluster
from rollflow.cli.training_run import TrainingRun
from rollflow.cli.trial import ERROR, SweepTrainable, Trial
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.files import os_errors_explained, write_file
from rollflow.core.ray_runtime import start_ray, stop_ray
from rollflow.core.settings import changed_keys
from rollflow.results.runs import find_runs
from rollflow.training.checkpoints.files import FOLDER_IN_A_RUN, manifest_in
from rollflow.training.checkpoints.storage import LocalFolder

_SECONDS_BETWEEN_LINES = 10
_DIED = "Its process died, as one does that runs out of memory or crashes in native code."
# Tune leaves Ctrl-C to us, and keeps quiet about its own folder, which holds nothing of use.
_TUNES_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_TUNES_ANALYSIS = logging.getLogger("ray.tune.analysis")


def run_sweep(
    experiments: list[Experiment],
    out: Path | None,
    resume: bool,
    parallel: int | None,
    address: str | None,
) -> None:
    """Checks every trial, and runs those that have not finished. Exits with 1 if any fails."""
    parallel = None if parallel is None else check_count("--parallel", parallel)
    folder = out or run_folder.DEFAULT_PARENT / "-"
    if resume and not (folder / run_folder.SWEEP).is_file():
        raise ConfigError(f"{folder} holds no sweep to resume: it has no {run_folder.SWEEP}.")
    if not resume:
        run_folder.check_is_free(folder)
    else:
        _check_extends(experiments, folder)
    runs = _checked_runs(experiments, folder, resume)
    waiting = {name: run for name, run in runs.items() if not _has_finished(run)}
    try:
        if address is not None:
            join_cluster(address)
        folder = out or run_folder.new_default_folder(experiments[0].name)
        with os_errors_explained("write to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            document = {k: v for one in experiments for k, v in one.as_document().items()}
            write_file(folder / run_folder.SWEEP, format_yaml(document).encode())
        say(f"Training {len(waiting)} of {len(runs)} trials into {folder}")
        monitor = _Monitor(folder.absolute())
        if waiting:
            monitor.run({name: run.experiment for name, run in waiting.items()}, parallel)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        stop_ray()
    finished = len(runs) - len(waiting) + monitor.finished
    say(f"{finished} of {len(runs)} trials have finished. The results are in {folder}")
    if finished + len(monitor.failed) < len(runs):
        say("Add --resume to go on with the others.")
        raise SystemExit(128 + (monitor.received or signal.SIGUSR1))  # Tune takes that one itself.
    if monitor.failed:
        raise SystemExit(f"Error: {len(monitor.failed)} failed. See {ERROR} in their folders.")


def _trials(experiments: list[Experiment]) -> list[tuple[str, Experiment]]:
    """Returns each trial with its folder within the sweep's."""
    places = run_folder.experiment_folders(experiments, Path())
    return [
        (str(place / name), trial)
        for place, experiment in zip(places, experiments, strict=True)
        for name, trial in experiment.trials()
    ]


def _check_extends(experiments: list[Experiment], out: Path) -> None:
    """Refuses a resume that would drop or change a trial, and so mix settings in one folder."""
    now = dict(_trials(experiments))
    for name, old in _trials(read_experiments(out / run_folder.SWEEP, None, None, None, None)):
        if name not in now:
            change = "be left out. List its values too"
        elif keys := changed_keys(
            old.config | {"run": old.run}, now[name].config | {"run": now[name].run}
        ):
            change = f"have another {keys[0]!r}. Leave that as it was"
        else:
            continue
        raise ConfigError(f"The trial {name} would {change}, or start a sweep in another --out.")


def _checked_runs(experiments: list[Experiment], out: Path, resume: bool) -> dict[str, TrainingRun]:
    """Returns each trial by its folder within `out`, or raises for one that would be refused."""
    trials = _trials(experiments)
    [(name, count)] = collections.Counter(name.lower() for name, _ in trials).most_common(1)
    if count > 1:
        raise ConfigError(f"A grid has the same value twice, so two trials would share {name}.")
    runs, checked = {}, set()
    for name, trial in trials:
        if not trial.stop:
            raise ConfigError("A sweep needs 'stop', or its first trials would never make room.")
        try:
            run = runs[name] = TrainingRun(trial, out / name, resume)
            run.trainer_class.resolve_config(trial.config)
            if (setting := repr((trial.run, trial.config | {"seed": 0}))) not in checked:
                run.trainer_class.check_config(trial.config)
                checked.add(setting)
        except ConfigError as error:
            raise ConfigError(f"In the trial {name}: {error}") from error
    return runs


def _has_finished(run: TrainingRun) -> bool:
    """Whether its checkpoint is that of a result that meets the stop criteria as they are now."""
    if not run.resume or run.path is None:
        return False
    saved = manifest_in(LocalFolder(run.path / FOLDER_IN_A_RUN)).get("training_iteration")
    try:
        results = find_runs([run.path / run_folder.RESULTS], None)[0].results
    except ConfigError:
        return False  # Resuming sets a damaged line aside.
    last = results[-1] if results else {}
    is_over = last.get("done") or run.stop.reached_by(last)
    return bool(is_over) and last.get("training_iteration") == saved


class _Monitor(tune.Callback, tune.Stopper):
    """Runs trials, prints their progress, and at a signal has them save and stop."""

    def __init__(self, folder: Path) -> None:
        self.finished = 0
        self.failed: list[str] = []
        self.received: int | None = None
        self._folder = folder
        # Trials look for this file, since Tune would give them only five seconds to save.
        self._stop_file = folder / f".stop-{secrets.token_hex(8)}"
        self._shown_at: dict[str, float] = {}
        """For each trial that has started its trainer, and has not ended."""

    def run(self, experiments: dict[str, Experiment], parallel: int | None) -> None:
        trials = [
            Trial(name, experiment, self._folder, self._stop_file, os.getcwd())
            for name, experiment in experiments.items()
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(self._stop_file.unlink, missing_ok=True)
            for number, handler in handle_endings(self._handle).items():
                stack.callback(signal.signal, number, handler)
            for name in _TUNES_SETTINGS.keys() - os.environ.keys():
                os.environ[name] = _TUNES_SETTINGS[name]
                stack.callback(os.environ.pop, name)
            stack.callback(_TUNES_ANALYSIS.setLevel, _TUNES_ANALYSIS.level)
            _TUNES_ANALYSIS.setLevel(logging.ERROR)
            start_ray()
            for trial in trials:  # One that can never fit is refused before any starts.
                SweepTrainable.default_resource_request({"trial": trial})
            tune.run(
                SweepTrainable,
                config={"trial": tune.grid_search(trials)},
                stop=self,
                callbacks=[self],
                max_concurrent_trials=parallel,
                storage_path=stack.enter_context(tempfile.TemporaryDirectory()),
                trial_dirname_creator=lambda trial: trial.trial_id,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                raise_on_failed_trial=False,
                verbose=0,
            )

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        tell("Each trial saves after its iteration. Press Ctrl-C again to stop without saving.")
        self._stop_file.touch()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False  # A trial says itself when it is done.

    def stop_all(self) -> bool:
        return self.received is not None and not self._shown_at

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        name, now = trial.config["trial"].name, time.monotonic()
        if result["done"]:
            self._shown_at.pop(name, None)
            self.finished += result["has_finished"]
            self.failed += [name] * result["has_failed"]
            say(f"{name}: {result['line']}")
        elif now - self._shown_at.get(name, -math.inf) >= _SECONDS_BETWEEN_LINES:
            self._shown_at[name] = now
            say(f"{name}: {result['line']}")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        name = trial.config["trial"].name
        self._shown_at.pop(name, None)
        self.failed.append(name)
        with contextlib.suppress(OSError):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
            write_file(self._folder / name / ERROR, _DIED.encode())
        say(f"{name}: Failed: {_DIED}")
