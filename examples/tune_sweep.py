"""A grid search over a trainer of your own. Results go to the folder given, or to runs/tune."""

import os
import sys

from custom_plan import ReusingPPO
from ray import tune

if __name__ == "__main__":
    analysis = tune.run(
        ReusingPPO,
        config={"env": "CartPole-v1", "seed": 0, "lr": tune.grid_search([1e-5, 1e-3])},
        stop={"training_iteration": 10},
        metric="episode_reward_mean",
        mode="max",
        checkpoint_at_end=True,
        storage_path=os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "runs/tune"),
        verbose=0,
    )
    print(f"Best lr: {analysis.best_config['lr']}, saved in {analysis.best_checkpoint.path}")
    print(f"Mean return: {analysis.best_result['episode_reward_mean']:.1f}")
