"""`rollflow train`."""

import contextlib
import signal
from pathlib import Path

from rollflow.cli import run_folder
from rollflow.cli.experiments import Experiment, trainer_class
from rollflow.cli.interrupts import Interrupts
from rollflow.cli.progress import notices_shown, progress_display, say
from rollflow.cli.stopping import StopCriteria
from rollflow.core.errors import ConfigError
from rollflow.core.ray_runtime import stop_ray


def train_all(experiments: list[Experiment], out: Path | None) -> None:
    """Checks every experiment, then runs one after another."""
    with Interrupts() as interrupts, notices_shown():
        try:
            runs = [
                _Run(e, path)
                for e, path in zip(experiments, _folders(experiments, out), strict=True)
            ]
            for run in runs[1:]:
                run.trainer_class.check_config(run.experiment.config)
            for run in runs:
                if interrupts.received is None:
                    run.train(interrupts)
        except KeyboardInterrupt:
            interrupts.received = interrupts.received or signal.SIGINT
        finally:
            stop_ray()
    if interrupts.received is not None:
        raise SystemExit(128 + interrupts.received)


def _folders(experiments: list[Experiment], out: Path | None) -> list[Path]:
    names = [run_folder.folder_name(experiment.name) for experiment in experiments]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"Two experiments would share a folder. Rename one: {', '.join(names)}.")
    if out is None:
        return [run_folder.new_default_folder(name) for name in names]
    return [out] if len(names) == 1 else [out / name for name in names]


class _Run:
    def __init__(self, experiment: Experiment, path: Path) -> None:
        self.experiment = experiment
        self.path = path
        self.stop = StopCriteria(experiment.stop, has_own_keys=":" in experiment.run)
        run_folder.check_is_free(path)
        self.trainer_class = trainer_class(experiment.run)

    def train(self, interrupts: Interrupts) -> None:
        experiment, reason = self.experiment, None
        with contextlib.ExitStack() as stack:
            trainer = stack.enter_context(self.trainer_class(experiment.config))
            params = {"run": experiment.run, "stop": experiment.stop, "config": trainer.config}
            folder = stack.enter_context(
                contextlib.closing(run_folder.RunFolder(self.path, params))
            )
            say(f"Training {experiment.name} into {self.path}")
            show = stack.enter_context(progress_display(experiment.name, self.stop.goals))
            interrupts.deferring = True
            while reason is None and interrupts.received is None:
                result = trainer.train()
                folder.write(result)
                show(result)
                reason = self.stop.met_by(result)
        interrupts.deferring = False
        say(f"Stopped: {reason or 'interrupted'}. Results are in {self.path / run_folder.RESULTS}")
