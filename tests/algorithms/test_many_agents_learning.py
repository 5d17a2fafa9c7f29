import runpy

import numpy as np
import pytest

from rollflow.algorithms import PPOTrainer
from rollflow.policies.random_policy import RandomPolicy
from tests.helpers import ROOT
from tests.many_agents import simple_spread, worker_for

pytestmark = [pytest.mark.learning, pytest.mark.parametrize("seed", [0, 1, 2])]
EPISODES = 200


def test_shared_ppo_beats_random_play_on_simple_spread(seed):
    worker = worker_for(simple_spread, 25 * EPISODES, RandomPolicy, ids=None, seed=seed)
    worker.sample()
    at_random = [episode.reward for episode in worker.take_episodes().latest]
    config = {
        "seed": seed,
        "train_batch_size": 1000,
        "gamma": 0.9,
        "lambda": 0.8,
        "observation_filter": "MeanStdFilter",
        "normalize_rewards": True,
    }
    with PPOTrainer(config, simple_spread) as trainer:
        for _ in range(30):
            steps = trainer.train()["timesteps_total"]
        learned = trainer.evaluate(EPISODES)["evaluation"]["episode_reward_mean"]
    mean, error = np.mean(at_random), np.std(at_random) / EPISODES**0.5
    print(f"\nseed {seed}: {learned:.1f} after {steps:,} steps; random {mean:.1f} ± {error:.1f}")
    assert learned > mean + 6 * error


def test_self_play_beats_a_random_player_at_tic_tac_toe(seed):
    example = runpy.run_path(str(ROOT / "examples/self_play.py"))
    returns = example["returns_against_random"](example["train"](seed, 70), seed, moves=8000)
    won, drew, lost = (returns.count(outcome) for outcome in (1, 0, -1))
    print(f"\nseed {seed}: won {won}, drew {drew}, lost {lost}: {won / (won + lost):.1%}")
    assert won >= 0.9 * (won + lost)
