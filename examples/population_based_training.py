"""Population Based Training (Jaderberg et al. 2017). It writes to the folder given, or runs/pbt."""

import os
import sys

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from rollflow.algorithms import PPOTrainer

RANGES = {"lr": (1e-5, 1e-2), "lambda": (0.8, 1.0), "clip_param": (0.05, 0.4)}


def within_ranges(config):
    """Tune multiplies a value by 0.8 or 1.2, which could take `lambda` above 1."""
    return config | {key: min(max(config[key], low), high) for key, (low, high) in RANGES.items()}


if __name__ == "__main__":
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=4,
        hyperparam_mutations={key: tune.loguniform(*bounds) for key, bounds in RANGES.items()},
        custom_explore_fn=within_ranges,
        synch=True,
    )
    analysis = tune.run(
        PPOTrainer,
        config={
            "env": "CartPole-v1",
            "lr": tune.grid_search([1e-5, 1e-3]),
            "lambda": 0.95,
            "clip_param": 0.2,
        },
        scheduler=scheduler,
        stop={"training_iteration": 12},
        metric="episode_reward_mean",
        mode="max",
        reuse_actors=True,
        storage_path=os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "runs/pbt"),
        verbose=0,
    )
    print({key: round(analysis.best_config[key], 5) for key in RANGES})
    print(f"Mean return: {min(t.last_result['episode_reward_mean'] for t in analysis.trials):.1f}")
