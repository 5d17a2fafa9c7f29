"""An LSTM policy under a cost limit, with RND's bonus, that resumes exactly."""

import tempfile

import numpy as np

from rollflow.algorithms import CPPOTrainer
from rollflow.envs import SpeedLimitEnv

config = {
    "env": SpeedLimitEnv,
    "seed": 0,
    "model": {"use_lstm": True, "lstm_cell_size": 16, "fcnet_hiddens": [32], "max_seq_len": 10},
    "cost_limit": 10,
    "curiosity": {"type": "rnd", "scale": 0.1},
    "train_batch_size": 800,
    "num_sgd_iter": 2,
    "lr": 3e-3,
    "metrics_num_episodes_for_smoothing": 32,
}

with tempfile.TemporaryDirectory() as folder:
    with CPPOTrainer(config) as trainer:
        for _ in range(40):  # The multiplier swings twice before it settles.
            result = trainer.train()
            print("return {episode_reward_mean:.1f}, cost {episode_cost_mean:.1f}".format(**result))
        trainer.save(folder)
        trainer.train()
        expected = trainer.get_policy().get_weights()
    with CPPOTrainer(config) as resumed:
        resumed.restore(folder)
        result = resumed.train()
        np.testing.assert_equal(resumed.get_policy().get_weights(), expected)

print(f"Mean return: {result['episode_reward_mean']:.1f}")
