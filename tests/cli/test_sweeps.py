import json
import signal
import subprocess
import sys
import time

import pytest

from rollflow.cli.experiments import read_experiments
from tests.cli.commands import results_in, rollflow
from tests.helpers import child_environment

PPO = "--run", "PPO", "--env", "CartPole-v1"
ONCE = "--stop", "{training_iteration: 1}"


def trials(tmp_path, text, *settings, **flags):
    (file := tmp_path / "sweep.yaml").write_text(text)
    [experiment] = read_experiments(file, None, None, None, None, settings, **flags)
    return dict(experiment.trials())


def test_grids_at_any_depth_multiply_with_seeds_and_name_their_folders(tmp_path):
    text = """
        run: {grid_search: [PPO, "a.b:C"]}
        env: E
        seeds: 2
        config: {seed: 5, model: {fcnet_hiddens: [8, {grid_search: [1, 2]}]}}
    """
    found = trials(tmp_path, text, "model.use_lstm=true")
    assert len(found) == 8
    assert all("/" not in name and ":" not in name for name in found)
    one = found["model.fcnet_hiddens.1=2,run=PPO,seed=6"]
    model = {"fcnet_hiddens": [8, 2], "use_lstm": True}
    assert (one.run, one.config) == ("PPO", {"env": "E", "seed": 6, "model": model})


def test_flags_replace_a_files_grid_or_reach_into_it(tmp_path):
    text = "{run: PPO, seeds: 3, config: {lr: {grid_search: [1, 2]}, m: {grid_search: [{a: 1}]}}}"
    [one] = trials(tmp_path, text, "lr=3", "m.b=2", "seed=7").values()
    assert one.config == {"lr": 3, "m": {"a": 1, "b": 2}, "seed": 7}
    found = trials(tmp_path, text, swept=["m=[1, 2],{c: 3}", "lr=1e-4"], seeds=1)
    assert [one.config["m"] for one in found.values()] == [[1, 2], {"c": 3}]


def test_seed_and_set_reach_a_single_run(tmp_path):
    flags = "--seed", 3, "--set", "train_batch_size=128", "--set", "model.fcnet_hiddens=[8]"
    assert rollflow("train", *PPO, *ONCE, *flags, "--out", tmp_path).exit_code == 0
    config = json.loads((tmp_path / "params.json").read_text())["config"]
    assert (config["seed"], config["model"]["fcnet_hiddens"]) == (3, [8])
    assert results_in(tmp_path)[0]["timesteps_total"] == 128


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*ONCE, "--set", "lr"], "KEY=VALUE"),
        ([*ONCE, "--set", "lr=1", "--set", "lr=2"], "use --grid"),
        ([*ONCE, "--grid", "lr=1e-3,0.001"], "same value twice"),
        ([*ONCE, "--grid", "lr=1e-3,fast"], "In the trial lr=fast"),
        ([*ONCE, "--grid", "lrr=1,2"], "Did you mean 'lr'"),
        ([*ONCE, "--set", "lr={grid_search: 3}"], "a list of values"),
        ([*ONCE, "--seeds", 10_000, "--grid", "lr=1,2"], "20,000 trials"),
        ([*ONCE, "--seeds", 10**12], "a sweep takes"),
        ([*ONCE, "--parallel", 2], "for a sweep"),
        ([*ONCE, "--seeds", 2, "--resume"], "no run to resume"),
        (["--seeds", 2], "needs 'stop'"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, flags, cause):
    done = rollflow("train", *PPO, *flags, "--out", tmp_path / "out")
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set", "gamma=0.5"], "another 'gamma'"),
        (["--seeds", 2], "lr=0.1 would be left out"),
        (["--grid", "lr=0.2,0.3"], "lr=0.1 would be left out"),
    ],
)
def test_a_resume_cannot_mix_settings_in_one_sweep(tmp_path, flags, cause):
    text = "{run: PPO, env: CartPole-v1, config: {lr: {grid_search: [0.1]}}}"
    (tmp_path / "sweep.yaml").write_text(text)
    done = rollflow("train", "--resume", "--out", tmp_path, *flags)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "sweep.yaml").read_text() == text


def start(folder, *arguments):
    command = [sys.executable, "-m", "rollflow", "train", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=child_environment(), **pipes)


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


HOLDING = """
import pathlib, time, rollflow

class Hold(rollflow.Callbacks):
    def on_train_result(self, *, trainer):
        if trainer.iteration == 3 and pathlib.Path("hold").exists():
            (trainer.run_folder / "waiting").touch()
            while not list(trainer.run_folder.parent.glob(".stop-*")):
                time.sleep(0.05)
"""


@pytest.mark.slow
def test_two_at_a_time_interrupted_and_resumed_a_sweep_gives_the_same_table(tmp_path):
    (tmp_path / "holding.py").write_text(HOLDING)
    sweep = *PPO, "--grid", "lr=3e-4,3e-5", "--seeds", 3, "--parallel", 2
    sweep += "--stop", "{training_iteration: 6}", "--set", "callbacks=holding:Hold"
    assert "6 of 6 trials have finished" in finish(start(tmp_path, *sweep, "--out", "whole"))

    (tmp_path / "hold").touch()
    process = start(tmp_path, *sweep, "--out", "parts")
    while len(list(tmp_path.glob("parts/*/waiting"))) < 2:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "0 of 6 trials have finished" in finish(process, 130)
    assert [len(results_in(one.parent)) for one in tmp_path.glob("parts/*/result.json")] == [3, 3]
    assert rollflow("compare", tmp_path / "parts").exit_code == 2

    (tmp_path / "hold").unlink()
    assert finish(start(tmp_path, "--resume", "--out", "parts")).count("after iteration 3") == 2
    whole, parts = (
        rollflow("compare", tmp_path / n, "--format", "csv") for n in ("whole", "parts")
    )
    assert whole.stdout == parts.stdout
    assert whole.stdout.count(",3,0,") == 2
    assert (
        "Runs: 6. Lines: 2"
        in rollflow("plot", tmp_path / "parts", "--out", tmp_path / "c.png").stdout
    )
    assert "Training 0 of 6" in finish(start(tmp_path, "--resume", "--out", "parts"))


FAILING = """
import os, gymnasium

class Env(gymnasium.Wrapper):
    def __init__(self, config):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault = config["fault"]

    def step(self, action):
        if self.fault == "raises":
            raise OSError("The simulator is gone.")
        if self.fault == "dies":
            os._exit(1)
        return self.env.step(action)
"""


@pytest.mark.slow
def test_trials_that_raise_or_die_do_not_stop_one_with_workers(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    (tmp_path / "sweep.yaml").write_text("""
        bad:
          run: PPO
          env: failing:Env
          config: {env_config: {fault: {grid_search: [raises, dies]}}}
        good:
          {run: PPO, env: "failing:Env", config: {env_config: {fault: null}, num_workers: 1}}
    """)
    output = finish(start(tmp_path, "sweep.yaml", *ONCE, "--out", "out"), 1)
    assert "1 of 3 trials have finished" in output
    assert len(results_in(tmp_path / "out/good")) == 1
    raised = (tmp_path / "out/bad/env_config.fault=raises/error.txt").read_text()
    assert "The simulator is gone." in raised and "step 1 of episode" in raised
    assert "died" in (tmp_path / "out/bad/env_config.fault=dies/error.txt").read_text()
