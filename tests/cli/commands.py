import json

from typer.testing import CliRunner

from rollflow.cli.commands import app


def rollflow(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def results_in(folder):
    return [json.loads(line) for line in (folder / "result.json").read_text().splitlines()]
