"""`rollflow rllib`: running and checking RLlib 1.x's experiment files and programs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rollflow.cli.commands import APP_SETTINGS, Env, Settings, as_a_command
from rollflow.core.errors import ConfigError
from rollflow.core.notices import printable

app = typer.Typer(**APP_SETTINGS, help="Run and check RLlib 1.x's experiment files and programs.")


@app.command()
def train(
    file: Annotated[
        Path | None, typer.Option("--config-file", "-f", help="A YAML file of experiments.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(help="Without a file: the algorithm, such as PPO.")
    ] = None,
    env: Env = None,
    config: Settings = None,
    stop: Annotated[str | None, typer.Option(metavar="JSON", help="Replaces each `stop`.")] = None,
    torch: Annotated[bool, typer.Option("--torch", help="Set the framework to PyTorch.")] = False,
    local_dir: Annotated[Path | None, typer.Option(help="By default, ~/ray_results.")] = None,
    checkpoint_freq: Annotated[
        int | None, typer.Option(help="Save every this many iterations.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with these experiments.")] = False,
) -> None:
    """Check all experiments, and then run each on Tune."""
    with as_a_command():
        from rollflow.cli.documents import parse_yaml
        from rollflow.core.ray_runtime import stop_ray
        from rollflow.rllib import tuning
        from rollflow.rllib.experiments import as_tune_arguments, check_experiment, read_experiments

        if (file is None) == (run is None):
            raise ConfigError("Give either -f FILE, or --run and --env.")
        changes = parse_yaml(config or "{}", "--config")
        if not isinstance(changes, dict):
            raise ConfigError("--config must be a dictionary.")
        changes |= ({"framework": "torch"} if torch else {}) | ({"env": env} if env else {})
        flags: dict[str, Any] = {"local_dir": local_dir, "checkpoint_freq": checkpoint_freq}
        flags = {
            k: v for k, v in (flags | {"stop": stop and parse_yaml(stop, "--stop")}).items() if v
        }
        entries = read_experiments(file) if file else {"default": {"run": run}}
        each = [
            as_tune_arguments(n, e | flags if isinstance(e, dict) else e, changes)
            for n, e in entries.items()
        ]
        for arguments in each:
            check_experiment(arguments)
        try:
            ended = [
                tuning.run(**one, resume=resume and "AUTO", raise_on_failed_trial=False, verbose=1)
                for one in each
            ]
        finally:
            stop_ray()
    if failed := [
        trial for analysis in ended for trial in analysis.trials if trial.status != "TERMINATED"
    ]:
        raise SystemExit(f"Error: These trials did not finish: {', '.join(map(str, failed))}.")


@app.command()
def check(
    paths: Annotated[list[Path], typer.Argument(help="Programs, experiment files, or folders.")],
) -> None:
    """List each import, key and call that will not work. Nothing is run."""
    with as_a_command():
        from rollflow.rllib.check import check_path

        findings = [finding for path in paths for finding in check_path(path)]
    for path, line, message in findings:
        print(printable(f"{path}:{line}: {message}"))
    print(f"{len(findings)} to change." if findings else "Nothing to change but the imports.")
    raise typer.Exit(bool(findings))


if __name__ == "__main__":
    app(prog_name="rollflow rllib")
