"""Installed as a user would: outside the checkout, in a new environment, without extras."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_with_no_workers_and_with_two(source, tmp_path):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    wanted = f"git+file://{tmp_path / 'clone'}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
        [wanted] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", wanted, cwd=tmp_path)
    shutil.rmtree(tmp_path / "clone")
    for workers in (0, 2):
        settings = "--config", json.dumps({"num_workers": workers}), "--out", str(workers)
        task = "--run", "PPO", "--env", "CartPole-v1", "--stop", '{"training_iteration": 2}'
        run(programs / "rollflow", "train", *task, *settings, cwd=tmp_path)
        last = json.loads((tmp_path / str(workers) / "result.json").read_text().splitlines()[-1])
        assert (last["timesteps_total"], last["num_healthy_workers"]) == (4096, workers)
    plot = subprocess.run([programs / "rollflow", "plot", "0"], cwd=tmp_path, capture_output=True)
    assert (plot.returncode, b"'plot' extra" in plot.stderr) == (2, True)
    shutil.rmtree(tmp_path / "env")
