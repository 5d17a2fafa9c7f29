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
        from rollflow.cli.train import join_cluster, train_all

        if resume:
            if out is None:
                raise ConfigError("--resume needs --out, the folder of the run to go on with.")
            file = file or saved_experiment(out)
        experiments = read_experiments(file, run, env, config, stop, checkpoint_freq)
        if address is not None:
            join_cluster(address, experiments)
        train_all(experiments, out, resume, plain)


@app.command()
def evaluate(
    folder: Checkpoint,
    episodes: Annotated[int | None, typer.Option(help="By default, evaluation_duration.")] = None,
    env: Env = None,
    explore: Annotated[bool, typer.Option("--explore", help="Draw actions at random.")] = False,
    seed: Annotated[int | None, typer.Option(help="Makes the episodes repeatable.")] = None,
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

        trusted = Trust.of(trust, trust_all)
        evaluate_checkpoint(
            folder, trusted, episodes, env, explore, seed, framework, policy_mapping_fn, video
        )


@app.command()
def plot(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders that hold runs.")],
    y: Annotated[
        list[str] | None,
        typer.Option(help="A result key, for each panel. [default: episode_reward_mean]"),
    ] = None,
    x: Annotated[str, typer.Option(help="The result key along the bottom.")] = "timesteps_total",
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf.")] = Path("curves.png"),
) -> None:
    """Draw learning curves. Runs that differ only in their seed share a line, with a band."""
    with as_a_command():
        from rollflow.cli.plot import plot_runs

        plot_runs(folders, x, y or ["episode_reward_mean"], out)


@app.command()
def export(
    folder: Checkpoint,
    out: Annotated[Path | None, typer.Option(help="By default, policy.onnx in the folder.")] = None,
    policy: Annotated[str | None, typer.Option(help="Its id, if there are several.")] = None,
    trust: Trusted = None,
    trust_all: TrustAll = False,
) -> None:
    """Write a saved policy as ONNX, with its normalisers and memory."""
    with as_a_command():
        from rollflow.cli.export import export_checkpoint

        export_checkpoint(folder, Trust.of(trust, trust_all), out, policy)


@app.command()
def explain(
    file: File = None,
    run: Run = None,
    env: Env = None,
    config: Settings = None,
    format: Annotated[str, typer.Option(help="text, mermaid or dot.")] = "text",
) -> None:
    """Print the stages of a trainer's plan."""
    with as_a_command():
        from rollflow.cli.experiments import read_experiments, trainer_class
        from rollflow.dataflow.explaining import FORMATS

        check_choice("--format", format, FORMATS)
        for experiment in read_experiments(file, run, env, config, None):
            with trainer_class(experiment.run)(experiment.config) as trainer:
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
