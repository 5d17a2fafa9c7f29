"""What the algorithms for logged data reach. With `-s`, these print the docs' figures."""

import json
from pathlib import Path

import numpy as np
import pytest

from rollflow.algorithms import BCTrainer, CQLTrainer, IQLTrainer, PPOTrainer, SACTrainer
from rollflow.execution import WriteDataset
from tests.helpers import run_python
from tests.offline.test_files import datasets  # noqa: F401

SEEDS = [0, 1, 2]


def log(trainer, folder, steps):
    """Writes what the trainer's present policy samples, and returns its episodes' mean return."""
    write, worker = WriteDataset(trainer.workers, folder), trainer.workers.local_worker()
    rewards = episodes = 0
    while steps > 0:
        batch = write(worker.sample())
        steps -= batch.count
        rewards, episodes = rewards + batch["rewards"].sum(), episodes + batch["dones"].sum()
    return rewards / episodes


def train_until(trainer, goal):
    while not trainer.train()["episode_reward_mean"] >= goal:
        pass


def score(trainer_class, env, config, updates):
    with trainer_class(config | {"evaluation_duration": 30}, env) as trainer:
        while trainer.train()["info"]["num_steps_trained"] < updates * 256:
            pass
        mean = trainer.evaluate()["evaluation"]["episode_reward_mean"]
    print(f" {trainer_class.__name__}: {mean:,.0f}")
    return mean


@pytest.fixture(scope="module")
def pendulums(tmp_path_factory):
    """100 episodes of SAC before it has learned anything, and 50 of it once it has."""
    folder = tmp_path_factory.mktemp("pendulums")
    with SACTrainer({"seed": 0, "metrics_num_episodes_for_smoothing": 20}, "Pendulum-v1") as sac:
        poor = log(sac, folder / "poor", 20_000)
        train_until(sac, -200)
        print(f" logged returns: {poor:,.0f} and {log(sac, folder / 'good', 10_000):,.0f}")
    return [folder / "poor", folder / "good"]


@pytest.mark.learning
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", SEEDS)
def test_from_poor_and_good_episodes_iql_and_cql_beat_cloning(pendulums, seed):
    config = {"seed": seed, "input": pendulums, "model": {"fcnet_hiddens": [64, 64]}}
    cloned = score(BCTrainer, "Pendulum-v1", config, 8000)
    assert score(IQLTrainer, "Pendulum-v1", config, 8000) > cloned
    cheaper = {"bc_iters": 1000, "num_actions": 4}
    assert score(CQLTrainer, "Pendulum-v1", config | cheaper, 8000) > cloned


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_from_good_episodes_cloning_balances_the_pole(seed):
    with PPOTrainer({"seed": seed}, "CartPole-v1") as trainer:
        train_until(trainer, 480)
        print(f" logged return: {log(trainer, 'good', 20_000):,.0f}")
    assert score(BCTrainer, "CartPole-v1", {"seed": seed, "input": "good"}, 2000) >= 450


@pytest.mark.learning
@pytest.mark.timeout(1800)
def test_a_dataset_of_2_gb_takes_little_more_memory_than_a_small_one():
    steps, width = 100, 500
    obs = np.random.default_rng(0).random((steps + 1, width)).tolist()
    episode = {"obs": obs[:-1], "new_obs": obs[1:], "actions": [0] * steps, "rewards": [1] * steps}
    line = json.dumps(episode | {"dones": [False] * (steps - 1) + [True]}) + "\n"
    episodes = 2 * 10**9 // len(line) + 1

    def peak_megabytes(count):
        with Path("data.json").open("w") as file:
            file.writelines(line for _ in range(count))
        source = """
        import resource, sys
        from gymnasium.spaces import Box, Discrete
        from rollflow.algorithms import BCTrainer

        spaces = {"observation_space": Box(0, 1, (500,)), "action_space": Discrete(2)}
        with BCTrainer({"input": "data.json", **spaces}) as trainer:
            while trainer.train()["timesteps_total"] < int(sys.argv[1]):
                pass
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)
        """
        try:
            return int(run_python(source, count * steps))
        finally:
            Path("data.json").unlink()

    small, large = peak_megabytes(5), peak_megabytes(episodes)
    print(f" {small} MB with 10 MB of data, and {large} MB with 2 GB")
    assert large < small + 500
