import json

import pytest

from rollflow.results.runs import find_runs, grouped
from tests.cli.test_plot import Y, rollflow, write_run


def lines(folder):
    return sorted(len(runs) for _, runs in grouped(find_runs([folder], [Y])))


@pytest.mark.parametrize(
    "folders",
    [
        [
            "x/PPOTrainer_E_ab12c_00000_0",
            "y/PPOTrainer_E_cd34e_00001_1",
            "x/DQNTrainer_E_ab12c_00002_0",
        ],
        ["first/0", "first/1", "second/0"],
    ],
)
def test_trials_whose_results_name_no_trainer_go_by_their_folders(folders, tmp_path):
    for seed, name in enumerate(folders):
        write_run(tmp_path / name, [(1, 1)], env="E", seed=seed)
    assert lines(tmp_path) == [1, 2]


def test_two_lambdas_are_two_settings(tmp_path):
    for seed, address in enumerate(["0x1", "0x1", "0x2"]):
        write_run(
            tmp_path / str(seed), [(1, 1)], env=f"<function <lambda> at {address}>", seed=seed
        )
    assert lines(tmp_path) == [1, 2]


def test_a_run_that_was_resumed_with_other_settings_has_its_own_line(tmp_path):
    def train(seed, lr, iterations, *more):
        config = json.dumps({"seed": seed, "lr": lr, "train_batch_size": 64, "compile": False})
        stop = json.dumps({"training_iteration": iterations})
        flags = "--run", "PPO", "--env", "CartPole-v1", "--config", config, "--stop", stop
        assert rollflow("train", *flags, "--out", tmp_path / str(seed), *more).exit_code == 0

    for seed, first_lr in enumerate([0.1, 0.1, 0.2]):
        train(seed, first_lr, 1)
        train(seed, 0.1, 2, "--resume")
    assert lines(tmp_path) == [1, 2]
