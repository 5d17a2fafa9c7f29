import pytest

from rollflow.algorithms import A2CTrainer, PPOTrainer
from rollflow.cli.experiments import read_experiments, trainer_class
from tests.helpers import ROOT

SEEDS = [0, 1, 2]


def steps_to_reach(goal, budget, trainer):
    with trainer:
        while (result := trainer.train())["timesteps_total"] <= budget:
            if result["episode_reward_mean"] >= goal:
                print(f" reached {goal} in {result['timesteps_total']:,} steps")
                return result["timesteps_total"]
    return float("inf")


@pytest.mark.parametrize("trainer", [PPOTrainer, A2CTrainer])
def test_each_algorithm_gets_well_beyond_random_play(trainer):
    assert steps_to_reach(100, 60_000, trainer({"seed": 0}, "CartPole-v1")) <= 60_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_ppos_defaults_solve_cartpole(num_workers, seed):
    trainer = PPOTrainer({"seed": seed, "num_workers": num_workers}, "CartPole-v1")
    assert steps_to_reach(450, 150_000, trainer) <= 150_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("file", sorted((ROOT / "experiments").iterdir()), ids=lambda f: f.stem)
def test_each_shipped_experiment_reaches_its_goal(file, seed):
    [experiment] = read_experiments(file, None, None, f'{{"seed": {seed}}}', None)
    goal, budget = experiment.stop["episode_reward_mean"], experiment.stop["timesteps_total"]
    assert steps_to_reach(goal, budget, trainer_class(experiment.run)(experiment.config)) <= budget
