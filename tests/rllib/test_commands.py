"""`rollflow rllib train` and `rollflow rllib check`."""

import json
import subprocess
import sys
import textwrap

import pytest

from rollflow.rllib.check import check_path
from tests.helpers import child_environment

EXPERIMENTS = """
swept:
    env: Pendulum-v0
    run: PG
    stop: {info: {num_steps_sampled: 100}}
    config:
        framework: tf
        train_batch_size: 50
        rollout_fragment_length: 50
        lr: {grid_search: [0.1, 0.01]}
plain:
    env: CartPole-v0
    run: DQN
    stop: {training_iteration: 1}
    config: {timesteps_per_iteration: 20, learning_starts: 10}
"""


def rllib(*arguments, cwd):
    command = [sys.executable, "-m", "rollflow", "rllib", *arguments]
    return subprocess.run(command, cwd=cwd, env=child_environment(), capture_output=True, text=True)


def findings(tmp_path, name, text):
    (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return [(line, message) for _, line, message in check_path(tmp_path)]


@pytest.mark.slow
def test_a_file_of_experiments_runs_with_its_sweep_and_nested_stop(tmp_path):
    (tmp_path / "e.yaml").write_text(EXPERIMENTS)
    done = rllib("train", "-f", "e.yaml", "--torch", "--local-dir", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "has retired Pendulum-v0" in done.stderr
    last = [
        json.loads(p.read_text().splitlines()[-1]) for p in tmp_path.glob("out/*/*/result.json")
    ]
    ends = sorted((one["config"]["lr"], one["training_iteration"]) for one in last)
    assert ends == [(5e-4, 1), (0.01, 2), (0.1, 2)]


def test_a_fault_in_any_experiment_stops_all_before_they_start(tmp_path):
    (tmp_path / "e.yaml").write_text(EXPERIMENTS.replace("learning_starts", "learning_start"))
    done = rllib("train", "-f", "e.yaml", "--local-dir", "out", cwd=tmp_path)
    assert (done.returncode, "Did you mean 'learning_starts'" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_program_is_read_and_not_run(tmp_path):
    program = """
    import numpy as np
    from ray import tune
    from ray.rllib.agents import ppo, qmix
    from ray.rllib.models.torch.misc import SlimFC
    open("ran", "w")
    config = {"horizon": 5, "model": {"grayscale": True, "zero_mean": True}}
    config["exploration_config"] = {"type": "ParameterNoise"}
    ppo.PPOTrainr(np.product(config))
    tune.run("QMIX", local_dir="out")
    """
    found = findings(tmp_path, "train.py", program)
    assert [line for line, _ in found] == [3, 6, 7, 8, 8, 9, 9]
    text = " ".join(message for _, message in found)
    assert all(
        advice in text for advice in ("Write np.prod", "Did you mean 'PPOTrainer'", "import tune")
    )
    done = rllib("check", ".", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "7 to change.")
    assert not (tmp_path / "ran").exists()


def test_each_bad_key_of_a_file_has_its_line(tmp_path):
    assert findings(tmp_path, "e.yaml", EXPERIMENTS) == []
    bad = EXPERIMENTS.replace("train_batch_size", "hiddens").replace("run: DQN", "run: QMIX")
    bad = bad.replace("framework: tf", "synchronize_filters: {grid_search: [true, false]}")
    assert [line for line, _ in findings(tmp_path, "e.yaml", bad)] == [6, 7, 10]


def test_checking_imports_nothing_that_a_file_names(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    text = "a: {run: PG, env: mine.Env, config: {callbacks: mine.C, model: {custom_model: mine.M}}}"
    assert findings(tmp_path, "e.yaml", text) == []
    assert not (tmp_path / "ran").exists()


def test_a_file_that_cannot_be_read_is_a_finding(tmp_path):
    assert findings(tmp_path, "old.py", "x = 1\nprint 'x'")[0][0] == 2
