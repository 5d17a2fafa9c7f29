"""The commands and their flags. Each imports what it needs only when it runs."""

import contextlib
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from rollflow.core.errors import ConfigError, NonFiniteError, WorkerFailedError, check_choice
from rollflow.core.notices import printable
from rollflow.core.trust import Trust

BAD_INPUT = 2

APP_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}
app = typer.Typer(**APP_SETTINGS)

File = Annotated[Path | None, typer.Argument(help="A YAML or JSON file of experiments.")]
Run = Annotated[str | None, typer.Option(help="The algorithm, such as PPO, or module:Trainer.")]
Env = Annotated[str | None, typer.Option(help="The environment, such as CartPole-v1.")]
Settings = Annotated[str | None, typer.Option(metavar="JSON", help="Config keys to change.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One config key, such as lr=3e-4. Repeat it."),
]
Folders = Annotated[list[Path], typer.Argument(help="Runs, or folders that hold runs.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best kept checkpoint.")]
Checkpoint = Annotated[str, typer.Argument(help="A checkpoint, or a run that holds one.")]
Trusted = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module that the checkpoint may import. Repeat it."),
]
TrustAll = Annotated[
    bool, typer.Option("--trust-all", help="Import whatever the checkpoint names.")
]


@app.callback()
def rollflow() -> None:
    """Reinforcement-learning algorithms as execution plans."""


@app.command()
def train(
    file: File = None,
    run: Run = None,
    env: Env = None,
    config: Settings = None,
    settings: Assignments = None,
    seed: Annotated[int | None, typer.Option(help="The seed, or the first of --seeds.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Train each setting this many times.")] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Train with each of these values. Repeat it."),
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(help="The most trials at a time. By default, as many as fit.")
    ] = None,
    stop: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Stop when any of these result keys reaches its value."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The output folder. By default, a new one in runs/.")
    ] = None,
    checkpoint_freq: Annotated[
        int | None, typer.Option(help="Save every this many iterations, not every five minutes.")
    ] = None,
    best_by: Annotated[
        str | None, typer.Option(metavar="KEY", help="Keep the best checkpoint by this result key.")
    ] = None,
    best_mode: Annotated[str | None, typer.Option(help="max, the default, or min.")] = None,
    keep_best: Annotated[int | None, typer.Option(help="Keep this many of the best.")] = None,
    keep_last: Annotated[int | None, typer.Option(help="Keep this many of the last.")] = None,
    track: Annotated[list[str] | None, typer.Option(help="Also log to mlflow or wandb.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    address: Annotated[
        str | None, typer.Option(help="Run the workers on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Print lines, not a live panel.")] = False,
) -> None:
    """Train from flags, or from a file whose values the flags override."""
    with as_a_command():
        from rollflow.cli.experiments import read_experiments
        from rollflow.cli.run_folder import saved_experiment
        from rollflow.cli.train import train_all

        if resume:
            if out is None:
                raise ConfigError("--resume needs --out, the folder of the run to go on with.")
            file = file or saved_experiment(out)
        assigned = [*(settings or []), *([] if seed is None else [f"seed={seed}"])]
        flags: dict[str, Any] = {"seeds": seeds, "checkpoint_freq": checkpoint_freq}
        flags |= {"best_by": best_by, "best_mode": best_mode, "keep_best": keep_best}
        flags |= {"keep_last": keep_last, "track": track or None}
        experiments = read_experiments(file, run, env, config, stop, assigned, grid or [], **flags)
        if any(experiment.trials()[0][0] for experiment in experiments):
            from rollflow.cli.sweep import run_sweep

            return run_sweep(experiments, out, resume, parallel, address)
        if parallel is not None:
            raise ConfigError("--parallel is for a sweep. Add --seeds or --grid.")
        return train_all(experiments, out, resume, plain, address)


@app.command()
def evaluate(
    folder: Checkpoint,
    best: Best = False,
    episodes: Annotated[int | None, typer.Option(help="By default, evaluation_duration.")] = None,
    env: Env = None,
    explore: Annotated[bool, typer.Option("--explore", help="Draw actions at random.")] = False,
    seed: Annotated[int | None, typer.Option(help="Fixes the episodes' starting states.")] = None,
    framework: Annotated[
        str | None, typer.Option(help="By default, the one that saved it.")
    ] = None,
    policy_mapping_fn: Annotated[
        str | None, typer.Option(help="module:function. By default, the one it was trained with.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(help="Record the episodes: a .gif, or with ffmpeg an .mp4.")
    ] = None,
    trust: Trusted = None,
    trust_all: TrustAll = False,
) -> None:
    """Play episodes with a saved policy, and print their statistics as JSON."""
    with as_a_command():
        from rollflow.cli.evaluate import evaluate_checkpoint
        from rollflow.training import best_checkpoint

        folder = best_checkpoint(folder) if best else folder
        trusted = Trust.of(trust, trust_all)
        evaluate_checkpoint(
            folder, trusted, episodes, env, explore, seed, framework, policy_mapping_fn, video
        )


@app.command()
def plot(
    folders: Folders,
    y: Annotated[
        list[str] | None,
        typer.Option(help="A result key, for each panel. [default: episode_reward_mean]"),
    ] = None,
    x: Annotated[str, typer.Option(help="The result key along the bottom.")] = "timesteps_total",
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf.")] = Path("curves.png"),
    smooth: Annotated[int, typer.Option(help="Average each run over this many results.")] = 1,
    band: Annotated[str, typer.Option(help="interval, or range for the extremes.")] = "interval",
) -> None:
    """Draw learning curves. Runs that differ only in their seed share a line, with a band."""
    with as_a_command():
        from rollflow.cli.plot import plot_runs

        plot_runs(folders, x, y or ["episode_reward_mean"], out, smooth, band)


@app.command()
def compare(
    folders: Folders,
    y: Annotated[str, typer.Option(help="The result key to compare.")] = "episode_reward_mean",
    last: Annotated[int, typer.Option(help="Average this many of a run's last values.")] = 1,
    at: Annotated[
        float | None, typer.Option(help="Score the runs where --x has this value, not at the end.")
    ] = None,
    x: Annotated[str, typer.Option(help="The key that measures progress.")] = "timesteps_total",
    format: Annotated[str, typer.Option(help="text, markdown or csv.")] = "text",
) -> None:
    """Print each setting's final score: its interquartile mean over seeds, and an interval."""
    with as_a_command():
        from rollflow.cli.compare import compare_runs

        print(compare_runs(folders, x, y, last, at, format))


@app.command()
def check(
    env: Annotated[str, typer.Option(help="The environment, such as module:Class.")],
    config: Settings = None,
    settings: Assignments = None,
    steps: Annotated[int, typer.Option(help="How many random steps to take.")] = 5000,
) -> None:
    """Try an environment, and say what is wrong with it or will hurt learning."""
    with as_a_command():
        from rollflow.cli.check import check_env
        from rollflow.cli.experiments import read_experiments

        [experiment] = read_experiments(None, "PPO", env, config, None, settings or [])
        is_sound = check_env(experiment.config, steps)
    raise typer.Exit(not is_sound)


@app.command()
def export(
    folder: Checkpoint,
    best: Best = False,
    out: Annotated[Path | None, typer.Option(help="By default, policy.onnx in the folder.")] = None,
    policy: Annotated[str | None, typer.Option(help="Its id, if there are several.")] = None,
    trust: Trusted = None,
    trust_all: TrustAll = False,
) -> None:
    """Write a saved policy as ONNX, with its normalisers and memory."""
    with as_a_command():
        from rollflow.cli.export import export_checkpoint

        export_checkpoint(folder, Trust.of(trust, trust_all), out, policy, best)


@app.command()
def explain(
    file: File = None,
    run: Run = None,
    env: Env = None,
    config: Settings = None,
    settings: Assignments = None,
    format: Annotated[str, typer.Option(help="text, mermaid or dot.")] = "text",
) -> None:
    """Print the stages of a trainer's plan."""
    with as_a_command():
        from rollflow.cli.experiments import read_experiments, trainer_class
        from rollflow.dataflow.explaining import FORMATS

        check_choice("--format", format, FORMATS)
        for experiment in read_experiments(file, run, env, config, None, settings or []):
            _, first = experiment.trials()[0]
            with trainer_class(first.run)(first.config) as trainer:
                trainer.plan.explain(format)


@app.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
def rllib(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run and check RLlib 1.x's experiment files and programs."""
    sys.argv[1:] = arguments or []
    runpy.run_module("rollflow.rllib", run_name="__main__")


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Shows Rollflow's notices, and turns its errors into one message and an exit status."""
    from rollflow.cli.progress import notices_shown

    try:
        with notices_shown():
            yield
    except (ConfigError, NonFiniteError, WorkerFailedError) as error:
        # From a worker, Ray wraps the error in one whose text is a whole traceback.
        cause = getattr(error, "cause", error)
        print(f"Error: {printable(str(cause))}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, ConfigError) else 1) from None


def main() -> None:
    """Runs the `rollflow` command on `sys.argv`, and exits with its status."""
    # As `python -m` would, so that `module:Class` finds a module in the current folder.
    sys.path.append(os.getcwd())
    app(prog_name="rollflow")
