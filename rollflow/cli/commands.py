"""The commands and their flags. Each imports what it needs only when it runs."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rollflow.core.errors import ConfigError, NonFiniteError

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path | None, typer.Argument(help="A YAML or JSON file of experiments.")]
Run = Annotated[str | None, typer.Option(help="The algorithm, such as PPO, or module:Trainer.")]
Env = Annotated[str | None, typer.Option(help="The environment, such as CartPole-v1.")]
Settings = Annotated[str | None, typer.Option(metavar="JSON", help="Config keys to change.")]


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
) -> None:
    """Train from flags, or from a file whose values the flags override."""
    with _clean_exit():
        from rollflow.cli.experiments import read_experiments
        from rollflow.cli.train import train_all

        train_all(read_experiments(file, run, env, config, stop), out)


@contextlib.contextmanager
def _clean_exit() -> Iterator[None]:
    try:
        yield
    except (ConfigError, NonFiniteError) as error:
        from rollflow.cli.progress import printable

        # From a worker, Ray wraps the error in one whose text is a whole traceback.
        cause = getattr(error, "cause", error)
        print(f"Error: {printable(str(cause))}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, ConfigError) else 1) from None


def main() -> None:
    # As `python -m` would, so that `module:Class` finds a module in the current folder.
    sys.path.append(os.getcwd())
    app(prog_name="rollflow")
