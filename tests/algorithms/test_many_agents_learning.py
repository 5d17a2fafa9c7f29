import runpy

import numpy as np
import pytest

from rollflow.algorithms import PPOTrainer
from rollflow.policies.random_policy import RandomPolicy
from tests.helpers import ROOT
from tests.many_agents import simple_spread, worker_for

pytestmark = pytest.mark.learning
EPISODES = 200


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


@pytest.mark.timeout(1800)
def test_mappo_and_independent_ppo_beat_random_play_on_simple_spread():
    worker = worker_for(simple_spread, 25 * EPISODES, RandomPolicy, ids=None, seed=0)
    worker.sample()
    at_random = [episode.reward for episode in worker.take_episodes().latest]
    mean, error = np.mean(at_random), np.std(at_random) / EPISODES**0.5
    print(f"\nrandom: {mean:.1f} ± {error:.1f}")
    for sees_state in (False, True):
        scores = []
        for seed in range(5):
            config = example("mappo")["CONFIG"] | {"seed": seed, "critic_sees_state": sees_state}
            with PPOTrainer(config) as trainer:
                for _ in range(50):
                    trainer.train()
                scores.append(trainer.evaluate(EPISODES)["evaluation"]["episode_reward_mean"])
        print(f"critic_sees_state={sees_state}: {np.round(scores, 1)}, mean {np.mean(scores):.1f}")
        assert min(scores) > mean + 6 * error


def share_won(returns):
    return returns.count(1) / (returns.count(1) + returns.count(-1))


@pytest.mark.parametrize("seed", range(5))
def test_a_league_learns_tic_tac_toe(seed, ray_cluster):
    league = example("league")
    with league["LeagueTrainer"](league["CONFIG"] | {"seed": seed, "num_workers": 2}) as trainer:
        for _ in range(200):
            size = trainer.train()["league"]["size"]
        rivals = [None, *map(trainer.get_policy, trainer.workers.snapshot_ids()[:3])]
        each = [
            league["returns_against"](trainer.get_policy("learner"), one, seed, 8000)
            for one in rivals
        ]
    of_all = [returns.count(1) / len(returns) for returns in each[1:]]
    print(f"\nseed {seed}: {size} policies, {share_won(each[0]):.1%}, {np.round(of_all, 2)}")
    assert size >= 10
    assert share_won(each[0]) >= 0.9
    assert min(of_all) > 0.5


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_curriculum_opens_a_lock_although_a_worker_is_killed(seed, ray_cluster):
    import ray

    lock = example("curriculum")
    config = lock["CONFIG"] | {"seed": seed, "num_workers": 2, "recreate_failed_workers": True}
    scores = []
    for trainer_class in (lock["CurriculumTrainer"], PPOTrainer):
        with trainer_class(config) as trainer:
            for iteration in range(120):
                result = trainer.train()
                if iteration == 20:
                    ray.kill(trainer.workers.remote_workers()[0], no_restart=False)
                if iteration == 21:
                    trainer.workers.await_healthy()
            assert (
                trainer.workers.foreach_worker(lambda w: w.foreach_env(lambda e: e.digits)[0])
                == [12] * 3
            )
            scores += [
                result["episode_reward_mean"],
                trainer.evaluate()["evaluation"]["episode_reward_mean"],
            ]
    print(f"\nseed {seed}: with {scores[:2]}, without {scores[2:]}")
    assert scores[0] > 0.7
    assert scores[1:] == [1, 0, 0]
